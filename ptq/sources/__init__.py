"""Where weights come from. `source.py` is the interface, and each other file is one kind."""
