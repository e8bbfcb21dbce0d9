"""CUDA kernels, their plain-torch references, and the quantized Linear that uses them."""
