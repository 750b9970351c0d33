# Sections 5.2 and 5.3 of vllm-ascend's guide to K3. The manual's page on recipes lists what differs.
version: 2
extends: a3-pd
model:
  path: /models/Kimi-K3-w4a8
  experts: null
draft:
  kind: mla
  path: /models/Kimi-K3-DSpark-MLA-NPU
  tokens: 7
  options: {draft_sample_method: greedy, enforce_eager: true}
options:
  max_num_seqs: 32
  gpu_memory_utilization: 0.8
roles:
  prefill:
    pp: 4
    pp_layer_partition: [25, 25, 24, 19]
    options:
      additional_config:
        multistream_overlap_shared_expert: false
        enable_fused_mc2: 2 # MegaMoE
        enable_shared_expert_dp: true
  decode:
    dp: 4
    external_lb: true
    options: {block_size: 384, cp_kv_cache_interleave_size: 384}
points:
  256k:
    summary: Prefill at PP4/TP16 and decode at DP4/TP16, with the MLA draft
    options: {max_model_len: 256K}
  1m:
    summary: The same for a million tokens, with decode's cache split by DCP16
    options: {max_model_len: 1M}
    roles:
      decode: {dcp: 16}
