"""Arguments of `npu_attn_res_fwd` and `npu_moe_front`, and their definitions in float64."""

import torch

from vllm_ascend_k3 import ops


def _new(*shape, scale=1.0, mean=0.0):
    return (mean + scale * torch.randn(shape)).bfloat16()


def residual_case(tokens, *, width=256, blocks=2, addends=1, **options):
    # The entries differ in size, and the one that takes no part is not read.
    bank = _new(tokens, blocks + 1, width) * torch.arange(1, blocks + 2)[:, None].bfloat16()
    bank[:, blocks] = torch.nan
    call = {
        "prefix_sum": _new(tokens, width),
        "addend": _new(tokens, width) if addends > 0 else None,
        "second_addend": _new(tokens, width) if addends > 1 else None,
        "block_residual": bank,
        "proj_weight": _new(1, width, scale=width**-0.5),
        "norm_weight": _new(width, scale=0.3, mean=1),
        "norm_eps": 1e-5,
        "num_valid_blocks": blocks,
        "output_norm_weight": _new(width, scale=0.3, mean=1),
    }
    return call | options


def front_case(tokens, weight="linear", *, width=256, experts=24, latent=96, top_k=4, blocks=2, **options):
    """`weight` is the down projection's form: "linear", "rows" or "packed", or the last two after "int8 "."""
    residual = residual_case(tokens, width=width, blocks=blocks)
    call = {
        "running_sum": residual["prefix_sum"],
        "delta": residual["addend"],
        "bank": residual["block_residual"],
        "blocks": blocks,
        "norm_weight": residual["norm_weight"],
        "proj_weight": residual["proj_weight"][0],
        "out_weight": residual["output_norm_weight"],
        "gate_weight": _new(experts, width, scale=width**-0.5),
        "bias": 0.1 * torch.randn(experts),
        "top_k": top_k,
    }
    if weight.startswith("int8"):
        down = torch.randint(-127, 128, (width, latent), dtype=torch.int8)
        call["down_scales"] = (0.5 + torch.rand(latent)) * width**-0.5 / 70
    else:
        down = _new(latent, width, scale=width**-0.5).T
    forms = {"linear": lambda x: x, "rows": torch.Tensor.contiguous, "packed": ops.pack_nz}
    return call | {"down_weight": forms[weight.removeprefix("int8 ")](down)} | options


def _rms_norm(x, weight, epsilon):
    return x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt() * weight.double()


def residual_definition(total, entries, norm_weight, proj_weight, out_weight, epsilon, out_epsilon):
    z = torch.cat([entries, total[:, None]], dim=1).double()
    scores = _rms_norm(z, norm_weight, epsilon) @ proj_weight.double()
    mix = (scores.softmax(1)[..., None] * z).sum(1)
    return mix if out_weight is None else _rms_norm(mix, out_weight, out_epsilon)


def assert_front(call, results):
    """Each step is held to the rounded result of the one before, so that its own error shows."""
    total, hidden, latent, logits, weights, experts = results
    delta = call.get("delta")
    assert torch.equal(total, call["running_sum"] if delta is None else call["running_sum"] + delta)

    vectors = call["norm_weight"], call["proj_weight"], call["out_weight"]
    epsilons = call.get("epsilon", 1e-5), call.get("out_epsilon", 1e-5)
    want = residual_definition(total, call["bank"][:, : call["blocks"]], *vectors, *epsilons)
    torch.testing.assert_close(hidden.double(), want, rtol=2**-8, atol=1e-4)

    x, down = hidden.double(), call["down_weight"].double()
    down = down if down.dim() == 2 else down.permute(1, 2, 0, 3).reshape(x.shape[1], -1)
    slack = 1e-5
    if "down_scales" in call:
        step = (x.abs().amax(1, keepdim=True) / 127).clamp_min(1e-300)
        down *= call["down_scales"]
        # An exact tie may round either way.
        ties = ((x / step).frac().abs() - 0.5).abs() < 1e-4
        x, slack = (x / step).round() * step, slack + (ties * step) @ down.abs()
    assert ((latent - x @ down).abs() <= 2**-8 * latent.double().abs() + slack).all()

    want = hidden.double() @ call["gate_weight"].double().T
    torch.testing.assert_close(logits.double(), want, rtol=1e-5, atol=1e-5)
    keys = want.sigmoid() + call["bias"]
    best = keys.topk(call["top_k"]).values
    torch.testing.assert_close(keys.gather(1, experts.long()), best, rtol=0, atol=1e-6)
    assert all(len(set(row)) == call["top_k"] for row in experts.tolist())
    want = want.sigmoid().gather(1, experts.long())
    want = want / want.sum(1, keepdim=True) if call.get("renormalize", True) else want
    torch.testing.assert_close(weights.double(), want * call.get("scale", 1), rtol=1e-5, atol=0)
