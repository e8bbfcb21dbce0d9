"""Carrying out a plan. Start reading at `loop.py`, then `block.py`."""
