"""KDA: its convolution, its recurrence for prefill and decode, and vllm-ascend's two helpers."""
