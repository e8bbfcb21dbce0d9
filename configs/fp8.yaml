# FP8 weights and activations, for throughput on Ada, Hopper and later cards. Quantizing needs no text.
version: 1
method: fp8
