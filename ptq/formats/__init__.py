"""What is stored: schemes, grids, bit packing and the compressed-tensors layout."""
