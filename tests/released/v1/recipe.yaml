version: 1
method: gptq
bits: 3
group-size: 32
symmetric: false
ignore: [layers.0.self_attn.o_proj]
layers:
  down_proj: {bits: 8, group_size: 64}
  layers.1.self_attn: {weights: fp8, granularity: channel, group_size: null, symmetric: true}
samples: 8
seq_len: 32
dataset: text.jsonl
