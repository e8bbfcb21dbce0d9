# INT8 weights and activations, for throughput on GPUs without FP8.
version: 1
method: int8
