version: 2
extends: a3-4node
summary: a3-4node with the GQA DSpark draft
draft:
  kind: gqa
  path: /models/Kimi-K3-DSpark
  tokens: 7
  options: {draft_sample_method: greedy, enforce_eager: true}
