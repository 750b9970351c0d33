# x and y are roles.prefill.count and roles.decode.count. The points are places to start tuning from.
version: 1
extends: a3-pd
model:
  path: /models/Kimi-K3-w4a8
  experts: null
store: {gib_per_npu: 16}
environment:
  PYTHONHASHSEED: 0 # Servers must agree on a prefix's hash.
  # These two are for nodes that HCCS joins.
  ACL_OP_INIT_MODE: 1
  ASCEND_ENABLE_USE_FABRIC_MEM: 1
roles:
  prefill: {dp: 4}
  decode: {dp: 4}
points:
  latency:
    summary: 1P1D with the store, the MLA draft and small batches
    draft:
      kind: mla
      path: /models/Kimi-K3-DSpark-MLA-NPU
      tokens: 7
      options: {draft_sample_method: greedy, enforce_eager: true}
    roles:
      decode:
        options: {max_num_seqs: 8}
  throughput:
    summary: 2P1D with the store, no draft and large batches
    options: {max_model_len: 32768}
    roles:
      prefill: {count: 2}
      decode:
        options: {max_num_seqs: 64}
