# What --target-bits 3.75 is compared with on a model of 30 blocks: 4 bits in the first 5 and the last 10, else 3.
version: 1
bits: 3
layers:
  're:.*\.layers\.([0-4]|2\d)\.': {bits: 4}
