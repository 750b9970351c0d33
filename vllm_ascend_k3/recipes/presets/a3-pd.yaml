# The whole model needs four nodes a side; see a3-8node-pd.
version: 2
extends: a3-1node
summary: Prefill on one node and decode on another, with the reduced checkpoint
environment:
  HCCL_BUFFSIZE: 1024
options:
  seed: 1024
  mm_processor_cache_gb: 1
  skip_mm_profiling: true
  compilation_config: null
  additional_config: null
roles:
  both: null
  prefill:
    tp: 16
    environment: {PYTHONHASHSEED: 0} # Servers with a store must agree on a prefix's hash.
    options:
      enforce_eager: true
      additional_config: {enable_flashcomm1: true}
  decode:
    tp: 16
    environment: {HCCL_OP_EXPANSION_MODE: AIV}
    draft_options: {enforce_eager: false}
    options:
      compilation_config: {cudagraph_mode: FULL_DECODE_ONLY}
      additional_config: {multistream_overlap_shared_expert: true, enable_mlapo: true}
