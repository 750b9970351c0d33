import pytest
import torch

from tests.support.formats import Served

KDA = "model.layers.0.self_attn"
EXPERT = "model.layers.2.block_sparse_moe.experts.4"


def test_mxfp4_experts_stay_packed_and_the_router_is_float32(build_model):
    model, tensors = build_model(mxfp4=True)
    model.load_weights(tensors.items())
    moe = model.model.layers[2].mlp
    held = [p for name, p in moe.experts.routed_experts.named_parameters() if name.startswith("w")]
    shipped = [t for name, t in tensors.items() if ".2.block_sparse_moe.experts." in name]
    assert sum(p.nbytes for p in held) == sum(t.nbytes for t in shipped)
    assert torch.equal(moe.experts.routed_experts.w2_weight_packed[4], tensors[f"{EXPERT}.w2.weight_packed"])

    x = torch.randn(3, moe.gate.weight.shape[1]).bfloat16()
    exact = x.double() @ tensors["model.layers.2.block_sparse_moe.gate.weight"].double().T
    torch.testing.assert_close(moe.gate(x)[0], exact.float())


def test_a_log_loses_its_padding_and_mtp_layers_are_passed_over(build_model):
    model, tensors = build_model(mxfp4=False, num_nextn_predict_layers=1)
    model.load_weights([*tensors.items(), ("model.layers.5.enorm.weight", torch.ones(72))])
    assert torch.equal(model.model.layers[0].self_attn.A_log, tensors[f"{KDA}.A_log"][:3])


@pytest.mark.parametrize(
    ("name", "damage", "complaint"),
    [
        # vLLM fuses these with their neighbours, so their parameter would count as loaded.
        (f"{KDA}.k_conv1d.weight", None, "lacks"),
        (f"{KDA}.b_proj.weight", None, "lacks"),
        (f"{EXPERT}.w3.weight_scale", None, "lacks"),
        ("lm_head.weight", None, "lacks"),
        # vLLM would cut or cast these without a word.
        (f"{KDA}.dt_bias", lambda t: t.repeat(2), "shape"),
        (f"{KDA}.A_log", lambda t: t[:2], "shape"),
        (f"{EXPERT}.w1.weight_scale", torch.Tensor.float, "dtype"),
        (f"{KDA}.o_proj.weight", lambda t: t.to(torch.int8), "dtype"),
        (f"{KDA}.o_proj.bias", lambda t: torch.zeros(72), "does not imply"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_tensor_name(build_model, name, damage, complaint):
    model, tensors = build_model(mxfp4=True)
    original = tensors.pop(name, None)
    if damage:
        tensors[name] = damage(original)
    with pytest.raises(ValueError, match=complaint) as error:
        model.load_weights(tensors.items())
    assert name in str(error.value)


def test_a_parameter_without_a_source_is_refused(build_model):
    model, tensors = build_model(mxfp4=False)
    model.model.stray = torch.nn.Parameter(torch.empty(1))
    with pytest.raises(ValueError, match=r"model\.stray"):
        model.load_weights(tensors.items())


@pytest.mark.parametrize("format", ["w4a8", "w4a8-mxfp", "w4a16", "fp8"])
def test_weights_stay_packed_in_whatever_order_they_come(build_from, stored, format):
    model, tensors = build_from(stored(format))
    model.load_weights(sorted(tensors.items(), key=lambda item: item[0][::-1]))
    held = sum(p.nbytes for p in model.parameters() if not p.is_floating_point() or p.itemsize == 1)
    codes = [t for name, t in tensors.items() if (not t.is_floating_point() or t.itemsize == 1)]
    assert held == pytest.approx(sum(t.nbytes for t in codes), rel=0.2 if format == "fp8" else 0.01)
    assert sum(p.nbytes for p in model.parameters()) < 1.2 * sum(t.nbytes for t in tensors.values())


def test_experts_of_one_layer_in_two_schemes_are_refused(model_of, stored, tmp_path):
    folder = Served("w8a8", keep_float=r"experts\.3\.w2").write(stored(), tmp_path / "mixed")
    with pytest.raises(ValueError, match=r"experts\.3\.w2 would be float"):
        model_of(folder)


def test_a_wrong_bias_stops_the_load_though_only_an_npu_would_read_it(build_from, stored):
    model, tensors = build_from(stored("w4a8"))
    tensors[f"{EXPERT}.w2.scale_bias"] = tensors[f"{EXPERT}.w2.scale_bias"].flip(1)
    with pytest.raises(ValueError, match=f"{EXPERT}.w2.scale_bias"):
        model.load_weights(tensors.items())
