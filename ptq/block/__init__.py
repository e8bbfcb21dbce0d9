"""The work on one block: its scaling, its rounding, and their division among ranks."""
