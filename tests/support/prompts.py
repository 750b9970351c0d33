"""Passages of the Python language reference, which the demo model recites."""

from pydoc_data.topics import topics

from vllm_ascend_k3.cli.demo import PROMPT

TEXT = "\n".join(topics.values())
PROMPTS = [PROMPT, "T", *(TEXT[start : start + 60] for start in range(5000, 400000, 66000))]
