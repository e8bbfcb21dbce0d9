# 4-bit weights: about a quarter of the size, and the fastest decoding. These are the defaults.
version: 1
method: auto
bits: 4
