# 4-bit weights from a single pass of statistics: quicker to make than w4a16, and less accurate.
version: 1
method: awq
bits: 4
