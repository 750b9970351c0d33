"""K3's vision tower and projector in float64, and the text model behind them."""

import copy
import json

import numpy as np
import torch
from safetensors.torch import load_file
from torch.nn.functional import conv2d, gelu, interpolate, pad

from tests.support.k3_reference import rms

EMBEDDING = "model.embed_tokens.weight"
EPS = torch.finfo(torch.float32).eps  # The tower's norms keep PyTorch's default.


class ReferenceVision:
    """For images that the processor does not scale down."""

    def __init__(self, folder):
        config = json.loads((folder / "config.json").read_text())
        self.config, self.slot = config["vision_config"], config["media_placeholder_token_id"]
        self.pixels = json.loads((folder / "preprocessor_config.json").read_text())["media_proc_cfg"]
        tensors = load_file(folder / "model.safetensors").items()
        self.w = {name.removesuffix(".weight"): x.double() for name, x in tensors if "language" not in name}

    def errors(self, completion, text_model, images):
        """The images' features become new tokens of `text_model`, which fill the prompt's slots."""
        table, model = text_model.w[EMBEDDING], copy.copy(text_model)
        model.w = model.w | {EMBEDDING: torch.cat([table, *map(self.features, images)])}
        prompt = torch.tensor(completion.prompt)
        prompt[prompt == self.slot] = torch.arange(len(table), len(model.w[EMBEDDING]))
        expected = model.logprobs(prompt.tolist() + completion.tokens[:-1])[len(prompt) - 1 :]
        return (expected[range(len(expected)), completion.tokens] - torch.tensor(completion.logprobs)).abs()

    def features(self, image):
        w, patch = self.w, self.config["patch_size"]
        x = torch.tensor(np.asarray(image), dtype=torch.float64) / 255
        x = pad(x, (0, 0, 0, -image.width % (2 * patch), 0, -image.height % (2 * patch)))
        x = (x - torch.tensor(self.pixels["image_mean"])) / torch.tensor(self.pixels["image_std"])
        x = conv2d(x.permute(2, 0, 1), w["vision_tower.patch_embed.proj"], stride=patch)
        rows, columns = x.shape[1:]
        positions = w["vision_tower.patch_embed.pos_emb"].permute(2, 0, 1)[None]
        x = (x + interpolate(positions, (rows, columns), mode="bilinear")[0]).flatten(1).T
        for index in range(self.config["vt_num_hidden_layers"]):
            at = f"vision_tower.encoder.blocks.{index}"
            x = x + self.attention(at, rms(x, EPS) * w[f"{at}.norm0"], columns)
            wide = rms(x, EPS) * w[f"{at}.norm1"] @ w[f"{at}.mlp.fc0"].T
            x = x + gelu(wide, approximate="tanh") @ w[f"{at}.mlp.fc1"].T
        x = rms(x, EPS) * w["vision_tower.encoder.final_layernorm"]
        x = x.view(rows // 2, 2, columns // 2, 2, -1).transpose(1, 2).reshape(rows * columns // 4, -1)
        x = gelu(x @ w["mm_projector.proj.0"].T) @ w["mm_projector.proj.2"].T
        return rms(x, 1e-5) * w["mm_projector.post_norm"]

    def attention(self, at, x, columns):
        heads = self.config["vt_num_attention_heads"]
        q, k, v = (x @ self.w[f"{at}.wqkv"].T).view(len(x), 3, heads, -1).permute(1, 2, 0, 3)
        # Pairs of values turn with a patch's column and with its row, alternately.
        dim, index = q.shape[-1], torch.arange(len(x))
        rates = 10000 ** -(torch.arange(0, dim, 4).double() / dim)
        angles = (torch.stack([index % columns, index // columns], -1)[:, None] * rates[:, None]).flatten(1)
        q, k = (torch.complex(y[..., ::2], y[..., 1::2]) * (1j * angles).exp() for y in (q, k))
        weights = ((q @ k.mH).real * dim**-0.5).softmax(-1)
        return (weights @ v).transpose(0, 1).flatten(1) @ self.w[f"{at}.wo"].T
