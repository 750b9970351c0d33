version: 1
extends: a3-4node
summary: a3-4node with the MLA DSpark draft
draft:
  kind: mla
  path: /models/Kimi-K3-DSpark-MLA-NPU
  tokens: 7
  options: {draft_sample_method: greedy, enforce_eager: true}
