# 3-bit weights, for when 4 bits do not fit. Expect a clear loss.
version: 1
method: auto
bits: 3
