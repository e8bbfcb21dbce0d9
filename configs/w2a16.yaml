# 2-bit weights, the last resort. They ruin a small model.
version: 1
bits: 2
symmetric: false
tune: 384
