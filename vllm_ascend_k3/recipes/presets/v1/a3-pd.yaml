# The whole model needs four nodes a side; see a3-xpyd.
version: 1
extends: a3-1node
summary: Prefill on one node and decode on another, with the reduced checkpoint
environment:
  HCCL_BUFFSIZE: 1024
options:
  compilation_config: null
  additional_config: null
roles:
  both: null
  prefill:
    tp: 16
    options:
      enforce_eager: true
      additional_config: {enable_flashcomm1: true}
  decode:
    tp: 16
    environment: {HCCL_OP_EXPANSION_MODE: AIV}
    options:
      compilation_config: {cudagraph_mode: FULL_DECODE_ONLY}
      additional_config: {multistream_overlap_shared_expert: true}
