# FP8 weights and activations, for throughput on Ada, Hopper and later GPUs. Quantizing needs no text.
version: 1
method: fp8
