# 4-bit weights with FP8 activations: small, and quick on long prompts in vLLM on Hopper.
version: 1
bits: 4
activations: fp8
