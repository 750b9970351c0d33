# The other three extend this one: K3's widths with few layers and experts, and no weights to read.
version: 2
extends: a3-1node
summary: The block-5 MLA draft at TP16
model: {path: /dummy, format: bf16, quarot: false, layers: 8, experts: 16}
draft:
  kind: mla-block5
  path: /dummy-draft
  tokens: 5
  options: {enforce_eager: true, draft_load_config: {load_format: dummy}}
options:
  load_format: dummy
  max_model_len: 4096
  max_num_seqs: 8
  max_num_batched_tokens: 1024
  kv_cache_memory_bytes: 1073741824
