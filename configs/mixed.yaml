# Each layer gets the bit width that its sensitivity earns. Set another size with --target-bits.
version: 1
target_bits: 3.75
