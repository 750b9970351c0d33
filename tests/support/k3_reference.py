"""Kimi K3 from its definition, in float64. It shares no code with the package or with vLLM."""

import json

import torch
from torch.nn.functional import pad, silu, softplus

from tests.support.reference_formats import read_weights, rounded


def rms(x, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


class ReferenceK3:
    def __init__(self, folder, *, ranks=1, expert_ranks=1, **serving):
        """`ranks` share each matrix that narrows, and `expert_ranks` each routed expert's."""
        self.config = json.loads((folder / "config.json").read_text())
        self.config = self.config.get("text_config", self.config)
        self.w, self.activations = read_weights(folder, self.config, **serving)
        self.ranks = {"o_proj": ranks, "down_proj": ranks, "w2": expert_ranks}

    def logprobs(self, tokens):
        """Row i is the distribution of the token after tokens[i]."""
        config, bank = self.config, []
        running = self.w["model.embed_tokens.weight"][tokens]
        for index in range(config["num_hidden_layers"]):
            at = f"model.layers.{index}"
            x = self.norm(f"{at}.input_layernorm", self.mix(f"{at}.self_attention_res", bank, running))
            if index % config["attn_res_block_size"] == 0:
                bank, running = [*bank, running], 0
            attention = self.kda if index + 1 in config["linear_attn_config"]["kda_layers"] else self.mla
            running = running + attention(f"{at}.self_attn", x)
            x = self.norm(f"{at}.post_attention_layernorm", self.mix(f"{at}.mlp_res", bank, running))
            dense = index < config["first_k_dense_replace"]
            running = running + (self.ffn(f"{at}.mlp", x) if dense else self.moe(f"{at}.block_sparse_moe", x))
        x = self.norm("model.norm", self.mix("model.output_attn_res", bank, running))
        return self.linear("lm_head", x).log_softmax(-1)

    def linear(self, name, x):
        if kind := self.activations.get(name):  # Each rank rounds its own share of the inputs.
            shares = x.chunk(self.ranks.get(name.rpartition(".")[2], 1), dim=-1)
            x = torch.cat([rounded(share, kind) for share in shares], dim=-1)
        return x @ self.w[f"{name}.weight"].T

    def norm(self, name, x, eps=None):
        return rms(x, eps or self.config["rms_norm_eps"]) * self.w[f"{name}.weight"]

    def mix(self, name, bank, running):
        z = torch.stack([*bank, running])
        return (self.linear(f"{name}_proj", self.norm(f"{name}_norm", z)).softmax(0) * z).sum(0)

    def kda(self, at, x):
        config = self.config["linear_attn_config"]
        heads, dim = config["num_heads"], config["head_dim"]

        def convolved(name):
            weight = self.w[f"{at}.{name}_conv1d.weight"]
            signal = pad(self.linear(f"{at}.{name}_proj", x).T, (weight.shape[-1] - 1, 0))
            return silu((signal.unfold(1, weight.shape[-1], 1) * weight).sum(-1)).T.reshape(-1, heads, dim)

        q, k, v = map(convolved, "qkv")
        q, k = (y / (y.square().sum(-1, keepdim=True) + 1e-6).sqrt() for y in (q, k))
        f = self.linear(f"{at}.f_b_proj", self.linear(f"{at}.f_a_proj", x)) + self.w[f"{at}.dt_bias"]
        f, rate = f.view(-1, heads, dim), self.w[f"{at}.A_log"][:heads, None].exp()
        bound = config.get("gate_lower_bound")
        g = -rate * softplus(f) if bound is None else bound * (rate * f).sigmoid()
        beta = self.linear(f"{at}.b_proj", x).sigmoid()

        state, o = x.new_zeros(heads, dim, dim), torch.empty_like(v)
        for t in range(len(x)):
            state = g[t].exp()[:, :, None] * state
            u = beta[t, :, None] * (v[t] - (k[t, :, None] @ state)[:, 0])
            state = state + k[t, :, :, None] * u[:, None]
            o[t] = (q[t, :, None] @ state)[:, 0] * dim**-0.5
        return self.gated_output(at, x, self.norm(f"{at}.o_norm", o))

    def mla(self, at, x):
        config, length = self.config, len(x)
        heads, nope, rank = config["num_attention_heads"], config["qk_nope_head_dim"], config["kv_lora_rank"]
        q = self.norm(f"{at}.q_a_layernorm", self.linear(f"{at}.q_a_proj", x), 1e-6)
        q = self.linear(f"{at}.q_b_proj", q).view(length, heads, -1)
        latent = self.linear(f"{at}.kv_a_proj_with_mqa", x)
        kv = self.linear(f"{at}.kv_b_proj", self.norm(f"{at}.kv_a_layernorm", latent[:, :rank], 1e-6))
        kv = kv.view(length, heads, -1)
        k = torch.cat([kv[..., :nope], latent[:, None, rank:].expand(-1, heads, -1)], dim=-1)
        scores = torch.einsum("thd,shd->hts", q, k) * q.shape[-1] ** -0.5
        scores += torch.full((length, length), -torch.inf).triu(1)
        return self.gated_output(at, x, torch.einsum("hts,shd->thd", scores.softmax(-1), kv[..., nope:]))

    def gated_output(self, at, x, o):
        return self.linear(f"{at}.o_proj", o.flatten(1) * self.linear(f"{at}.g_proj", x).sigmoid())

    def ffn(self, at, x, names=("gate_proj", "up_proj", "down_proj")):
        beta, clip = self.config["activation_situ_beta"], self.config["activation_situ_linear_beta"]
        gate, up = (self.linear(f"{at}.{name}", x) for name in names[:2])
        if self.activations.get(f"{at}.{names[2]}") == "mxfp8":  # The operator's input is bfloat16.
            gate, up = gate.bfloat16().double(), up.bfloat16().double()
        y = beta * (gate / beta).tanh() * gate.sigmoid() * clip * (up / clip).tanh()
        return self.linear(f"{at}.{names[2]}", y)

    def moe(self, at, x):
        config = self.config
        scores = self.linear(f"{at}.gate", x).sigmoid()
        chosen = (scores + self.w[f"{at}.gate.e_score_correction_bias"]).topk(config["num_experts_per_token"])
        weights = scores * torch.zeros_like(scores).scatter(1, chosen.indices, 1)
        weights = weights / weights.sum(1, keepdim=True) * config["routed_scaling_factor"]
        latent = self.linear(f"{at}.routed_expert_down_proj", x)
        routed = sum(
            weights[:, [e]] * self.ffn(f"{at}.experts.{e}", latent, ("w1", "w3", "w2"))
            for e in range(config["num_experts"])
        )
        routed = self.linear(f"{at}.routed_expert_up_proj", self.norm(f"{at}.routed_expert_norm", routed))
        return routed + self.ffn(f"{at}.shared_experts", x)
