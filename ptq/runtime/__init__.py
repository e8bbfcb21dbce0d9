"""Running a checkpoint, quantized or not: its backend, layer fusion, and scoring."""
