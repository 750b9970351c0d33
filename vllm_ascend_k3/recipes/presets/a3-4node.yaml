# The other presets extend this one. Its settings follow vllm-ascend's guide to K3.
version: 2
summary: The whole model in W4A8 at DP4/TP16/EP64
chip: a3
model:
  path: /models/Kimi-K3-w4a8
  format: w4a8
  quarot: true
roles:
  both: {dp: 4, tp: 16}
environment:
  HCCL_BUFFSIZE: 800
  PYTORCH_NPU_ALLOC_CONF: expandable_segments:True
options:
  served_model_name: kimi-k3
  trust_remote_code: true
  tokenizer_mode: kimi_k3
  reasoning_parser: kimi_k3
  tool_call_parser: kimi_k3
  enable_auto_tool_choice: true
  mm_encoder_tp_mode: data
  mm_processor_cache_gb: 0
  enable_prefix_caching: true
  enable_prompt_tokens_details: true
  max_model_len: 131072
  max_num_seqs: 16
  max_num_batched_tokens: 8192
  gpu_memory_utilization: 0.9
  compilation_config: {cudagraph_mode: FULL_DECODE_ONLY}
  additional_config: {enable_cpu_binding: true, enable_flashcomm1: true}
