version: 2
extends: mla-block5-tp16.yaml
summary: MTP with an image
draft: {kind: mtp, path: null, tokens: 1}
