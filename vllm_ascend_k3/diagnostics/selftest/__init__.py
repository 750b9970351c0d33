"""`selftest`: each operator on this machine's device, checked and timed beside vllm-ascend's."""
