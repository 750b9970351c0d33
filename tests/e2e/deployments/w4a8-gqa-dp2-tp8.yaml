version: 2
extends: mla-block5-tp16.yaml
summary: W4A8 with the GQA draft at DP2/TP8
model: {format: w4a8}
draft: {kind: gqa, tokens: 7}
roles:
  both: {dp: 2, tp: 8}
