version: 2
extends: a3-4node
summary: a3-4node with the block-5 MLA DSpark draft
draft:
  kind: mla-block5
  path: /models/Kimi-K3-DSpark-Block5
  tokens: 5
  options: {draft_sample_method: greedy, enforce_eager: true}
