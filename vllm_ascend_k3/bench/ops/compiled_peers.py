"""The small operators as one would write them for `torch.compile`, with only what the cases use."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _normalised(x: Tensor, weight: Tensor, epsilon: float = 1e-5) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight


def rms_norm(
    x: Tensor, weight: Tensor, epsilon: float, gate: Tensor | None = None, **given: Any
) -> tuple[Tensor, Tensor | None]:
    if gate is not None:
        return (_normalised(x.float(), weight, epsilon) * gate.float().sigmoid()).to(x.dtype), None
    total = x.float() + given["residual"]
    return _normalised(total, weight, epsilon).to(x.dtype), total.to(x.dtype)


def attn_residual(running_sum: Tensor, delta: Tensor, bank: Tensor, blocks: int, **given: Any) -> Tensor:
    running_sum += delta
    entries = [z.float() for z in (*bank[:, :blocks].unbind(1), running_sum)]
    query = given["norm_weight"].float() * given["proj_weight"]
    scores = [(z * query).sum(-1) * (z.square().mean(-1) + given["epsilon"]).rsqrt() for z in entries]
    shares = torch.stack(scores).softmax(0)
    mixed = functools.reduce(
        torch.add, [share[:, None] * z for share, z in zip(shares, entries, strict=True)]
    )
    return _normalised(mixed, given["out_weight"]).to(delta.dtype)


def situ_and_mul(x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, dim=-1)
    return (4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (up / 25).tanh()).to(x.dtype)


def moe_route(logits: Tensor, bias: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    scores = logits.sigmoid()
    experts = (scores + bias).topk(top_k).indices
    weights = scores.gather(1, experts)
    return weights / weights.sum(1, keepdim=True), experts.int()


def moe_group(experts: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    pairs = experts.flatten()
    order, places = (
        pairs.argsort(stable=True),
        torch.arange(len(pairs), dtype=pairs.dtype, device=pairs.device),
    )
    counts = pairs.new_zeros(count).index_add(0, pairs, torch.ones_like(pairs))
    rows = torch.empty_like(pairs).scatter(0, order, places)
    return counts, (order // experts.shape[1]).int(), rows.view_as(experts)


def moe_combine(y: Tensor, rows: Tensor, weights: Tensor, norm_weight: Tensor) -> Tensor:
    terms = [y[row] * weight[:, None] for row, weight in zip(rows.T, weights.T, strict=True)]
    return _normalised(functools.reduce(torch.add, terms), norm_weight).to(y.dtype)


def _move(conv: Tensor, state: Tensor, table: Tensor, rows: Tensor, sources: Tensor, targets: Tensor) -> None:
    old, new = table[rows, sources], table[rows, targets]
    conv[new], state[new] = conv[old], state[old]


def functions() -> dict[str, Callable[..., object]]:
    """Each shape is compiled apart, which gives the compiler its best chance."""
    compiled = functools.partial(torch.compile, dynamic=False, fullgraph=True)
    move = compiled(_move)

    def state_copy(**given: Any) -> None:
        for layer in zip(given["conv_pools"], given["state_pools"], given["block_tables"], strict=True):
            move(*layer, given["requests"], given["source_columns"], given["target_columns"])

    whole: list[Any] = [rms_norm, attn_residual, situ_and_mul, moe_route, moe_group, moe_combine]
    return {function.__name__: compiled(function) for function in whole} | {"state_copy": state_copy}
