"""The checkpoint formats from their definitions, in float64. It shares no code with the package."""

import re

import torch
from safetensors.torch import load_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
FP8_LAYERS = re.compile(r"self_attn\.\w+_proj(_with_mqa)?$|(mlp|shared_experts)\.\w+_proj$|\.w[123]$")


def unpack_mxfp4(packed, scale):
    codes = torch.stack([packed % 16, packed // 16], dim=-1).flatten(1)
    return E2M1[codes.long()] * powers(scale)


def powers(e8m0):
    return (2.0 ** (e8m0.double() - 127)).repeat_interleave(32, dim=1)


def unpack_w4a8(packed):
    byte = packed.long() % 256
    nibbles = torch.stack([byte % 16, byte // 16], dim=1).flatten(0, 1)
    return torch.where(nibbles < 8, nibbles, nibbles - 16).double()


def unpack_w4a16(packed, scale):
    word = packed.long() % 2**32
    values = torch.stack([word // 16**place % 16 - 8 for place in range(8)], dim=-1).flatten(1)
    return values * scale.double().repeat_interleave(values.shape[1] // scale.shape[1], dim=1)


def rounded(x, kind):
    """The values that int8 by row, or MXFP8, holds for `x`."""
    if kind == "int8":
        step = x.abs().amax(-1, keepdim=True).clamp(min=1e-300) / 127
        return (x / step).round() * step
    blocks = x.unflatten(-1, (-1, 32))
    scale = 2 ** (blocks.abs().amax(-1, keepdim=True).log2().floor() - 8).clamp(min=-127)
    elements = (blocks / scale).clamp(-448, 448)
    step = 2 ** (elements.abs().log2().floor().clamp(min=-6) - 3)  # E4M3
    return ((elements / step).round() * step * scale).flatten(-2)


def read_weights(folder, config, fp8=False, mxfp8_activations=False):
    """Each weight's values, and the rounding of each matrix's inputs where it has one."""
    tensors = {}
    for path in folder.glob("*.safetensors"):
        tensors |= {name.removeprefix("language_model."): t for name, t in load_file(path).items()}
    weights, activations = {name: tensor.double() for name, tensor in tensors.items()}, {}
    for matrix in {name.rpartition(".")[0] for name in tensors if name.endswith((".weight", "_packed"))}:
        weight = tensors.get(f"{matrix}.weight", tensors.get(f"{matrix}.weight_packed"))
        scale, kind = tensors.get(f"{matrix}.weight_scale"), None
        if weight.dtype == torch.int8:
            kind, four_bits = "int8", len(weight) < len(scale)
            weight = (unpack_w4a8(weight) if four_bits else weight.double()) * scale.double()
        elif weight.dtype == torch.int32:
            weight = unpack_w4a16(weight, scale)
        elif weight.dtype == torch.uint8:
            kind = "mxfp8" if mxfp8_activations or f"{matrix}.weight" in tensors else None
            weight = unpack_mxfp4(weight, scale)
        elif scale is not None:
            kind, weight = "mxfp8", weight.double() * powers(scale)
        elif weight.dtype == torch.float8_e4m3fn or (fp8 and FP8_LAYERS.search(matrix)):
            if (scale := tensors.get(f"{matrix}.weight_scale_inv")) is not None:
                block = torch.ones(config["quantization_config"]["weight_block_size"])
                weight = weight.float() * torch.kron(scale, block)[: len(weight), : weight.shape[1]]
            if not matrix.endswith("kv_b_proj") and weight.shape[1] % 32 == 0:
                kind, weight = "mxfp8", rounded(weight.bfloat16().double(), "mxfp8")
        weights[f"{matrix}.weight"], activations[matrix] = weight.double(), kind
    return weights, activations
