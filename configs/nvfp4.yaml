# FP4 weights in groups of 16: 4.5 bits, and more accurate than w4a16.
version: 1
weights: nvfp4
