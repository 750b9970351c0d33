"""The cases of all our operators. To add an operator, list the cases of its file here."""

from vllm_ascend_k3.bench.cases import expert_ffn, kda, mla_prolog, moe_front, moe_tail, situ, triton

CASES = [
    *kda.CASES,
    *mla_prolog.CASES,
    *situ.CASES,
    *moe_front.CASES,
    *moe_tail.CASES,
    *expert_ffn.CASES,
    *triton.CASES,
]
