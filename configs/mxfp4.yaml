# FP4 weights with power-of-two scales, for runtimes that ask for MXFP4. At this size, w4a16 loses less.
version: 1
weights: mxfp4
