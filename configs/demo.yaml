# A first look, in a few minutes on a laptop. The defaults are more accurate.
version: 1
method: gptq
samples: 48
seq_len: 128
