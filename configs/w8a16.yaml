# 8-bit weights: half the size and nearly no loss. Quantizing needs no text.
version: 1
method: rtn
bits: 8
