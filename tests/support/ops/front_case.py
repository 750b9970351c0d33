"""Arguments of `npu_moe_front`, and its definition in float64."""

import torch

from vllm_ascend_k3 import ops


def front_case(tokens, weight="linear", *, width=256, experts=24, latent=96, top_k=4, blocks=2, **options):
    """`weight` is the down projection's form: "linear", "rows" or "packed", or the last two after "int8 "."""

    def new(*shape, scale=1.0, mean=0.0):
        return (mean + scale * torch.randn(shape)).bfloat16()

    call = {
        "running_sum": new(tokens, width),
        "delta": new(tokens, width),
        # The entries differ in size, and those that take no part are not read.
        "bank": new(tokens, blocks + 1, width) * torch.arange(1, blocks + 2)[:, None].bfloat16(),
        "blocks": blocks,
        "norm_weight": new(width, scale=0.3, mean=1),
        "proj_weight": new(width, scale=width**-0.5),
        "out_weight": new(width, scale=0.3, mean=1),
        "gate_weight": new(experts, width, scale=width**-0.5),
        "bias": 0.1 * torch.randn(experts),
        "top_k": top_k,
    }
    call["bank"][:, blocks] = torch.nan
    if weight.startswith("int8"):
        down = torch.randint(-127, 128, (width, latent), dtype=torch.int8)
        call["down_scales"] = (0.5 + torch.rand(latent)) * width**-0.5 / 70
    else:
        down = new(latent, width, scale=width**-0.5).T
    forms = {"linear": lambda x: x, "rows": torch.Tensor.contiguous, "packed": ops.pack_nz}
    return call | {"down_weight": forms[weight.removeprefix("int8 ")](down)} | options


def _rms_norm(x, weight, epsilon):
    return x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt() * weight.double()


def assert_front(call, results):
    """Each step is held to the rounded result of the one before, so that its own error shows."""
    total, hidden, latent, logits, weights, experts = results
    delta = call.get("delta")
    assert torch.equal(total, call["running_sum"] if delta is None else call["running_sum"] + delta)

    z = torch.cat([call["bank"][:, : call["blocks"]], total[:, None]], dim=1).double()
    scores = _rms_norm(z, call["norm_weight"], call.get("epsilon", 1e-5)) @ call["proj_weight"].double()
    mix = (scores.softmax(1)[..., None] * z).sum(1)
    want = _rms_norm(mix, call["out_weight"], call.get("out_epsilon", 1e-5))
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
