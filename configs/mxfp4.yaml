# FP4 weights with power-of-two scales, for runtimes that ask for MXFP4.
version: 1
weights: mxfp4
