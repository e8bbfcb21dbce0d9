"""Running a checkpoint, quantized or not: its backend, layer fusion, decoding, and sampling text."""
