"""A config that is not K3's, or that vLLM could not serve, is refused by the field's name."""

import json
import shutil

import pytest

from vllm_ascend_k3.cli import main
from vllm_ascend_k3.fixtures import MODEL
from vllm_ascend_k3.recipes import released

DSA = {"dsa_layers": [4], "index_topk": 2048, "index_head_dim": 128, "index_num_heads": 32}
TEXT, KDA, VISION = "text_config", "linear_attn_config", "vision_config"


def write_config(folder, path, value):
    holder = config = released.target(layers=4, experts=8)
    for name in path[:-1]:
        holder = holder[name]
    holder[path[-1]] = value
    (folder / "config.json").write_text(json.dumps(config))


def recipe(action, folder):
    settings = [f"model.path={folder}", "options.max_model_len=4096", "roles.both.dp=1"]
    return main(["recipe", action, "a5-4node", *(f"--set={setting}" for setting in settings)])


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ((TEXT, "dsa_config"), DSA),
        (("model_type",), "kimi_k31"),
        (("architectures",), ["KimiK31ForConditionalGeneration"]),
        ((TEXT, "index_topk"), 2048),
        ((TEXT, "n_routed_experts_per_layer"), [0, 8, 4, 8]),
        ((TEXT, "n_routed_experts_per_layer"), {"1": 4}),
        ((TEXT, "num_experts_per_layer"), [4, 4, 4]),
        ((TEXT, "n_routed_experts"), 4),
        ((TEXT, "mla_use_output_gate"), False),
        ((TEXT, "mla_use_nope"), "true"),
        ((TEXT, "latent_moe_use_norm"), False),
        ((TEXT, "attn_res_block_size"), None),
        ((TEXT, "tie_word_embeddings"), True),
        ((TEXT, "sliding_window"), 4096),
        ((TEXT, "max_position_embeddings"), "8192"),
        ((TEXT, "max_position_embeddings"), None),
        ((TEXT, "num_experts_per_token"), 9),
        ((TEXT, "num_experts_per_token"), "2"),
        ((TEXT, "num_expert_group"), 3),
        ((TEXT, "topk_group"), 2),
        ((TEXT, "rms_norm_eps"), "1e-5"),
        ((TEXT, "routed_scaling_factor"), float("nan")),
        ((TEXT, "moe_renormalize"), "false"),
        ((TEXT, "hidden_act"), "SiTU"),
        ((TEXT, "eos_token_id"), "257"),
        ((TEXT, KDA, "use_full_rank_gate"), False),
        ((TEXT, KDA, "kda_layers"), ["1", 2, 3]),
        ((TEXT, KDA, "kda_layers"), [0, 1, 2]),
        ((TEXT, KDA, "full_attn_layers"), [3, 4]),
        ((TEXT, KDA, "full_attn_layers"), None),
        ((VISION, "attn_bias"), True),
        ((VISION, "mm_projector_type"), "patchmerger"),
    ],
    ids=lambda x: x[-1] if isinstance(x, tuple) else "",
)
def test_each_command_names_the_field(command, capsys, tmp_path, path, value):
    write_config(tmp_path, path, value)
    status, report, message = command("inspect", tmp_path)
    assert (status, report) == (1, "") and path[-1] in message
    for action in ("fit", "render"):
        assert recipe(action, tmp_path) == 1
        printed, message = capsys.readouterr()
        assert not printed and "model.path" in message and path[-1] in message


@pytest.mark.parametrize(
    ("name", "value"),
    [("dsa_config", None), ("n_routed_experts_per_layer", [0, 8, 8, 8]), ("n_routed_experts", 8)],
)
def test_a_field_that_changes_nothing_is_taken(command, capsys, tmp_path, name, value):
    reports = []
    for path in ((TEXT, "comment"), (TEXT, name)):
        write_config(tmp_path, path, value)
        assert recipe("fit", tmp_path) == 0
        reports.append(capsys.readouterr().out + command("inspect", tmp_path)[1])
    assert reports[0] == reports[1] and "8 in each of 3 layers" in reports[0]


def test_shrink_leaves_no_count_of_experts_behind(command, tmp_path):
    source = shutil.copytree(MODEL, tmp_path / "source")
    config = json.loads((source / "config.json").read_text()) | {"n_routed_experts_per_layer": [0, 8, 8, 8]}
    (source / "config.json").write_text(json.dumps(config))
    assert command("shrink", source, tmp_path / "out", "--experts=2")[0] == 0
    assert "2 in each of 3 layers" in command("inspect", tmp_path / "out")[1]
