"""What is stored: schemes, grids, scales, bit packing, and the histograms that ranges are chosen from."""
