"""vLLM's layers on the host: its CustomOps on our operators, the experts, and packed weights."""
