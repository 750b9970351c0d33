"""The logger of the code that runs inside vLLM, which prints only the loggers below its own."""

from vllm.logger import init_logger

logger = init_logger("vllm.ascend_k3")
