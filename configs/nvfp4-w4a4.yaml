# FP4 weights and activations, for throughput on Blackwell GPUs. Others emulate it.
version: 1
weights: nvfp4
activations: nvfp4
