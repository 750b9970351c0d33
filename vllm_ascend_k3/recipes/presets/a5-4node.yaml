version: 2
extends: a3-4node
summary: The released MXFP4 checkpoint on A5 at DP4/TP8/EP32
chip: a5
model:
  path: /models/Kimi-K3
  format: mxfp4
  quarot: false
roles:
  both: {tp: 8}
options:
  max_num_batched_tokens: 24576
