"""`python -m vllm_ascend_k3`, which is the same as `vllm-ascend-k3`."""

from vllm_ascend_k3.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
