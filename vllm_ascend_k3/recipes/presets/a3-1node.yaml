# A quarter of the experts on a quarter of the NPUs: each NPU holds what it would in a3-4node.
version: 2
extends: a3-4node
summary: A checkpoint reduced to 224 experts at TP16, for bringing a node up
model:
  path: /models/Kimi-K3-w4a8-224
  experts: 224
roles:
  both: {dp: 1}
