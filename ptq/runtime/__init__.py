"""Running a checkpoint, quantized or not: its backend, layer fusion, scoring, and sampling text."""
