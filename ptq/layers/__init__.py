"""Which layers are quantized, and to which scheme each. Defaults adapt; requests do not."""
