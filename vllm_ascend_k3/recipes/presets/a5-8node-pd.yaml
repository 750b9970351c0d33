# Sections 5.2 and 5.3 of vllm-ascend's guide to K3. The manual's page on recipes lists what differs.
version: 2
extends: a3-8node-pd
chip: a5
model: # On this chip, prefill's MegaMoE takes only the MX formats.
  path: /models/Kimi-K3-w4a8-mxfp
  format: w4a8-mxfp
  quarot: false
draft:
  kind: mla-block5
  path: /models/Kimi-K3-DSpark-Block5
environment:
  HCCL_BUFFSIZE: 800
  HCCL_OP_EXPANSION_MODE: CCU_SCHED
roles:
  prefill:
    tp: 8
    pp_layer_partition: [24, 24, 24, 21]
    options: {max_num_batched_tokens: 16384}
  decode:
    tp: 8
    environment: {HCCL_OP_EXPANSION_MODE: CCU_SCHED}
    options:
      block_size: 768
      cp_kv_cache_interleave_size: 768
      max_num_batched_tokens: 768
      gpu_memory_utilization: 0.9
points:
  256k:
    summary: On A5, prefill at PP4/TP8 and decode at DP4/TP8, with the block-5 draft
    options: {max_model_len: 256K}
  1m:
    summary: The same for a million tokens, with decode's cache split by DCP8
    options: {max_model_len: 1M}
    roles:
      decode: {dcp: 8}
