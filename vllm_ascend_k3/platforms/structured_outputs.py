"""Structured outputs for prompts that do not reason, such as those of `/v1/completions`.

With a reasoning parser, vLLM applies a grammar only once the reasoning has ended. K3's parser takes a
prompt without any think marker for one that is still reasoning, so the grammar would never apply.
"""

from functools import cache
from typing import Any


@cache
def constrain_plain_prompts() -> None:
    """vLLM has no hook for this, and its completions have no field that says whether they reason."""
    from vllm.v1.structured_output import StructuredOutputManager

    stock = StructuredOutputManager._get_reasoner

    def get_reasoner(self: Any, request: Any) -> Any:
        reasoner, structured = stock(self, request), request.structured_output_request
        # The chat and responses APIs say what they want in one of these two fields.
        if reasoner is None or structured.reasoning_ended is not None or structured.reasoning_parser_kwargs:
            return reasoner
        if not _is_plain(request.prompt_token_ids or [], reasoner):
            return reasoner
        structured.reasoning_ended = True
        return None

    StructuredOutputManager._get_reasoner = get_reasoner


def _is_plain(prompt: list[int], reasoner: Any) -> bool:
    from vllm.reasoning.kimi_k3_reasoning_parser import KimiK3ReasoningParser, _newest_marker

    if not isinstance(reasoner, KimiK3ReasoningParser):
        return False
    return _newest_marker(prompt, reasoner._think_open_ids, reasoner._think_close_ids) != 0
