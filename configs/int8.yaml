# INT8 weights and activations, for throughput on cards without FP8.
version: 1
method: int8
