"""Lets vLLM serve trellises, and integers on ptq's kernels. It enters at `registration.py`."""
