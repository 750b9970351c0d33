version: 2
extends: mla-block5-tp16.yaml
summary: Prefill on eight NPUs and decode on the other eight
draft: {kind: mla, tokens: 7}
roles:
  both: null
  prefill:
    tp: 8
    options: {enforce_eager: true}
  decode: {tp: 8}
