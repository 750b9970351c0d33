"""The three drafts as plain functions of their checkpoints' tensors, to train them. No code is shared with
the served ones, so a draft that is accepted there shows that both read the format alike."""

import torch
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu


def rotate(x, positions, theta, interleaved):
    """`x` is [B, T, heads, D] and `positions` [T]."""
    half = x.shape[-1] // 2
    angles = (positions[:, None] * theta ** -(torch.arange(half) / half))[:, None]
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], dim=-1)


class Network:
    """A weight is made when it is first used, so the forward pass is also the list of tensors."""

    def __init__(self, config, target):
        self.config, self.target, self.w = config, target, {}

    def weight(self, name, *shape):
        if name not in self.w:
            start = torch.ones(shape) if len(shape) == 1 else 0.5 * torch.randn(shape) * shape[1] ** -0.5
            self.w[name] = start.requires_grad_()
        return self.w[name]

    def linear(self, name, x, width):
        return x @ self.weight(f"{name}.weight", width, x.shape[-1]).T

    def norm(self, name, x):
        return rms_norm(x.float(), x.shape[-1:], self.weight(f"{name}.weight", x.shape[-1]), 1e-5)


class DSpark(Network):
    def logits(self, taps, tokens, anchors, block, causal):
        """[B, anchors, block, vocabulary]: after each anchor's token, given the hidden states before it."""
        config, width = self.config, self.config["hidden_size"]
        context = self.norm(self.CONTEXT_NORM, self.linear(self.CONTEXT, taps, width))
        positions = (anchors[:, None] + torch.arange(block)).flatten()
        inputs = tokens[:, positions]
        masked = inputs.masked_fill(torch.arange(len(positions)) % block > 0, config["mask_token_id"])
        x = self.target["model.embed_tokens.weight"][masked]

        owner, past = anchors.repeat_interleave(block)[:, None], torch.arange(taps.shape[1])
        own = (owner == owner.T) & ((positions[:, None] >= positions) | (not causal))
        visible, everywhere = torch.cat([past < owner, own], dim=1), torch.cat([past, positions])
        age = positions[:, None] - everywhere
        for layer in range(config["num_hidden_layers"]):
            at, seen = f"layers.{layer}", visible
            if "layer_types" in config and config["layer_types"][layer] == "sliding_attention":
                seen = visible & (age >= 0) & (age < config["sliding_window"])
            y = self.norm(f"{at}.input_layernorm", x)
            heads = self.heads(f"{at}.self_attn", y, positions, torch.cat([context, y], dim=1), everywhere)
            q, k, v = (part.transpose(1, 2) for part in heads)
            y = scaled_dot_product_attention(q, k, v, seen, enable_gqa=True).transpose(1, 2).flatten(2)
            x = x + self.linear(f"{at}.self_attn.o_proj", y, width)
            y = self.norm(f"{at}.post_attention_layernorm", x)
            gate, up = (
                self.linear(f"{at}.mlp.{n}_proj", y, config["intermediate_size"]) for n in ("gate", "up")
            )
            x = x + self.linear(f"{at}.mlp.down_proj", silu(gate) * up, width)

        vocabulary = config["vocab_size"]
        previous = self.weight("markov_head.markov_w1.weight", vocabulary, config["markov_rank"])[inputs]
        base = self.norm(self.FINAL_NORM, x) @ self.target["lm_head.weight"].T
        return base + self.linear("markov_head.markov_w2", previous, vocabulary), positions


class GqaDSpark(DSpark):
    CONTEXT, CONTEXT_NORM, FINAL_NORM = "fc", "hidden_norm", "norm"

    def heads(self, at, x, positions, sources, source_positions):
        dim, theta = self.config["head_dim"], self.config["rope_parameters"]["rope_theta"]

        def project(name, y, heads):
            return self.linear(f"{at}.{name}_proj", y, self.config[heads] * dim).unflatten(-1, (-1, dim))

        q = self.norm(f"{at}.q_norm", project("q", x, "num_attention_heads"))
        k = self.norm(f"{at}.k_norm", project("k", sources, "num_key_value_heads"))
        v = project("v", sources, "num_key_value_heads")
        return rotate(q, positions, theta, False), rotate(k, source_positions, theta, False), v


class MlaDSpark(DSpark):
    CONTEXT, CONTEXT_NORM, FINAL_NORM = "context_proj", "context_norm", "final_norm"

    def heads(self, at, x, positions, sources, source_positions):
        config, theta = self.config, self.config["rope_parameters"]["rope_theta"]
        heads, rank = config["num_attention_heads"], config["kv_lora_rank"]
        nope, rope = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
        q = self.norm(f"{at}.q_a_layernorm", self.linear(f"{at}.q_a_proj", x, config["q_lora_rank"]))
        q = self.linear(f"{at}.q_b_proj", q, heads * (nope + rope)).unflatten(-1, (heads, -1))
        latent = self.linear(f"{at}.kv_a_proj_with_mqa", sources, rank + rope)
        kv = self.norm(f"{at}.kv_a_layernorm", latent[..., :rank])
        kv = self.linear(f"{at}.kv_b_proj", kv, heads * (nope + config["v_head_dim"])).unflatten(
            -1, (heads, -1)
        )
        shared = rotate(latent[:, :, None, rank:], source_positions, theta, True).expand(-1, -1, heads, -1)
        q = torch.cat([q[..., :nope], rotate(q[..., nope:], positions, theta, True)], dim=-1)
        return q, torch.cat([kv[..., :nope], shared], dim=-1), kv[..., nope:]


class Mtp(Network):
    """Trains a few weights. The rest of the layer is that of the target's MLA layer."""

    TRAINED = ("o_proj", "shared_experts", "layernorm", "routed_expert_norm")

    def __init__(self, reference, donor):
        super().__init__(reference.config, reference.w)
        self.reference, self.donor = reference, donor
        for name, weight in reference.w.items():
            if name.startswith(donor) and any(part in name for part in self.TRAINED):
                # The layer starts near the identity.
                quiet = (
                    0.1 if name.endswith(("o_proj.weight", "down_proj.weight", "expert_norm.weight")) else 1
                )
                reference.w[name] = self.w[name[len(donor) + 1 :]] = (quiet * weight).requires_grad_()

    def step(self, hidden, following):
        """One sequence's logits and hidden states, a token further on."""
        model, at = self.reference, self.donor
        embedded = (
            self.target["model.embed_tokens.weight"][following] * (torch.arange(len(hidden)) > 0)[:, None]
        )
        joined = torch.cat([self.norm("enorm", embedded), self.norm("hnorm", hidden)], dim=-1)
        x = self.linear("eh_proj", joined, hidden.shape[-1])
        x = x + model.mla(f"{at}.self_attn", model.norm(f"{at}.input_layernorm", x))
        x = x + model.moe(f"{at}.block_sparse_moe", model.norm(f"{at}.post_attention_layernorm", x))
        return self.norm("shared_head.norm", x) @ self.target["lm_head.weight"].T, x
