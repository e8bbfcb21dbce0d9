"""Where weights come from. `source.py` is the interface."""
