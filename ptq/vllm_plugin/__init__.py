"""Lets vLLM serve trellises, and integers on ptq's kernels. It enters at `registration.py`."""

FLAG = "ptq"  # as in --quantization ptq
EXL3 = "exl3"
