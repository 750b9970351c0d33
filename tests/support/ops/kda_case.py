"""KDA inputs, their float64 definition token by token, and the two operators called on them."""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F

from vllm_ascend_k3 import ops

K = 128
TOLERANCE = 0.01


def relative_error(got, want):
    return float((got.double() - want).norm() / want.norm())


def assert_close(got, want):
    assert got.shape == want.shape
    assert relative_error(got, want) < TOLERANCE


def offsets(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def log_decay(raw, A_log, dt_bias, form, lower_bound=-5.0):
    if form == "given":
        return raw.double()
    x, rate = raw.double() + dt_bias.double().view(raw.shape[-2:]), A_log.double().exp()[:, None]
    return lower_bound * torch.sigmoid(rate * x) if form == "bounded" else -rate * F.softplus(x)


@dataclass
class Case:
    """Raw inputs in the layout TND, as a layer would pass them."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    g: torch.Tensor
    beta: torch.Tensor
    A_log: torch.Tensor
    dt_bias: torch.Tensor
    form: str = "bounded"
    lower_bound: float = -5.0
    activates: bool = True  # the L2 norm and beta's sigmoid

    @classmethod
    def random(cls, tokens, heads, form="bounded", seed=0, key_heads=None, v_dim=128, dtype=torch.bfloat16):
        """Channels range from no memory to a memory of thousands of tokens."""
        torch.manual_seed(seed)
        q, k = torch.randn(2, tokens, key_heads or heads, K).to(dtype)
        v = torch.randn(tokens, heads, v_dim).to(dtype)
        g, beta = torch.randn(tokens, heads, K).to(dtype), torch.randn(tokens, heads).to(dtype)
        A_log, dt_bias = torch.rand(heads) - 0.5, torch.rand(heads * K) * 12 - 9
        if form == "given":
            g = log_decay(g, A_log, dt_bias, "softplus").float()
        return cls(q, k, v, g, beta, A_log, dt_bias, form)

    def __getitem__(self, tokens):
        return replace(self, **{name: getattr(self, name)[tokens] for name in ("q", "k", "v", "g", "beta")})

    def states(self, slots, dtype=torch.float32):
        """About as large as what tokens write, so that both show in a result."""
        return (0.1 * torch.randn(slots, *self.v.shape[1:], K)).to(dtype)

    def activated(self, beta_scale=1):
        group = self.v.shape[1] // self.q.shape[1]
        q, k = (x.double().repeat_interleave(group, 1) for x in (self.q, self.k))
        beta = self.beta.double()
        if self.activates:
            q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
            beta = beta_scale * beta.sigmoid()
        return (
            q,
            k,
            self.v.double(),
            log_decay(self.g, self.A_log, self.dt_bias, self.form, self.lower_bound),
            beta,
        )

    def definition(self, state=None, beta_scale=1):
        """The outputs and the final state, [H, V, K], of one sequence."""
        q, k, v, g, beta = self.activated(beta_scale)
        S = v.new_zeros(*v.shape[1:], K) if state is None else state.double().clone()
        out = torch.empty_like(v)
        for t in range(len(v)):
            S *= g[t].exp()[:, None, :]
            u = beta[t, :, None] * (v[t] - (S @ k[t, :, :, None])[..., 0])
            S.addcmul_(u[:, :, None], k[t, :, None, :])
            out[t] = (S @ q[t, :, :, None])[..., 0] * K**-0.5
        return out, S

    @property
    def inputs(self):
        return self.q, self.k, self.v, self.g, self.beta

    @property
    def options(self):
        raw = self.form != "given"
        return dict(
            A_log=self.A_log if raw else None,
            dt_bias=self.dt_bias if raw else None,
            use_gate_in_kernel=raw,
            safe_gate=self.form == "bounded",
            lower_bound=self.lower_bound,
            use_qk_l2norm_in_kernel=self.activates,
            use_beta_sigmoid_in_kernel=self.activates,
        )

    def recurrent(self, pool, cu_seqlens, slots, **options):
        return ops.npu_recurrent_kda(*self.inputs, pool, cu_seqlens, slots, **self.options | options)

    def chunked(self, **options):
        return ops.npu_chunk_kda_fwd(*self.inputs, K**-0.5, 64, "TND", **self.options | options)

    def through_pool(self, operator, pool, cu_seqlens, slots, **options):
        """Either operator, with one slot for each sequence."""
        if operator == "chunk":
            return self.chunked(state_pool=pool, cu_seqlens=cu_seqlens, state_indices=slots, **options)[0]
        return self.recurrent(pool, cu_seqlens, slots[:, None].expand(-1, len(self.q)), **options)


def to_gpu(case):
    return replace(case, **{name: x.cuda() for name, x in vars(case).items() if isinstance(x, torch.Tensor)})


def assert_sequences(case, before, bounds, slots, out, pool):
    """The given sequences ran, and no other token or slot shows anything."""
    out, pool = out.cpu(), pool.cpu()
    for (start, end), slot in zip(pairwise(bounds), slots, strict=True):
        if start < end:
            want, want_state = case[start:end].definition(before[slot])
            assert_close(out[start:end], want)
            assert_close(pool[slot], want_state)
            pool[slot] = before[slot]
    assert torch.equal(pool, before)
    assert not out[bounds[-1] :].any()
