# Stored with the first release. Do not edit: the JSON files beside it are what that release printed for it.
version: 1
extends: a3-pd
summary: Two decode servers behind one prefill server
model:
  path: /data/Kimi K3/w4a8-für-224
draft:
  kind: mla
  path: /data/Kimi-K3-DSpark
  tokens: 7
  replay: yes
  options: {draft_sample_method: greedy}
store:
  # gib_per_npu: 16
connector: {transfer_timeout: 20, kv_lease_duration: 60, model_id: site-a}
cluster:
  addresses: [10.0.0.1, 10.0.0.2, 10.0.0.3]
  interface: bond0
  port: 9000
  reserve_gib: 6.5
environment:
  HCCL_BUFFSIZE: null
  TASK_QUEUE_ENABLE: 1
  UMASK: 027
  WINDOW: 1:30
  SINCE: 2026-01-31
options:
  --max-num-batched-tokens: 16_384
  served_model_name: [kimi-k3, k3]
  enable_prompt_tokens_details: off
  tool_call_parser: ~
  enable_auto_tool_choice: null
roles:
  prefill:
    options: &small {max_num_seqs: 4, gpu_memory_utilization: 0.85}
  decode:
    count: 2
    options:
      <<: *small
      max_num_seqs: 32
points:
  chat:
    options: {max_model_len: 32768}
  2:
    draft: null
    options: {max_model_len: 65536}
