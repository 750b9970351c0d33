"""A slip in a preset gives what its writer meant or a message with the line, and never another deployment."""

import pytest

from vllm_ascend_k3.cli import main
from vllm_ascend_k3.errors import CommandError
from vllm_ascend_k3.recipes import loading
from vllm_ascend_k3.recipes.commands import processes


@pytest.fixture
def read(tmp_path):
    def read(more, parent="a3-4node-mla"):
        (path := tmp_path / "mine.yaml").write_text(f"version: 2\nextends: {parent}\n{more}\n", "utf-8")
        return loading.read(str(path)).at()

    return read


@pytest.mark.parametrize(
    ("more", "line", "message"),
    [
        ("options: {max_model_len: 32,768}", 3, "768 has no value"),
        ("options:\n  max_model_len: 32,768", 4, "write a number without commas"),
        ("environment:\n  HCCL_BUFFSIZE: 1,024", 4, "write a number without commas"),
        ("environment: {ASCEND_RT_VISIBLE_DEVICES: 0,1}", 3, "put text that has a comma in quotes"),
        ("options: {gpu_memory_utilization: 1,0}", 3, "0 has no value"),
        ("options: {cudagraph_capture_sizes: [512, 1,024]}", 3, "1,024 would be two items"),
        ("model: {path:/data/x}", 3, "a colon needs a space after it"),
        ("model: {path\N{FULLWIDTH COLON}/data/x}", 3, "has no value"),
        ("model:\n  path:/data/x", 3, "with a space after the colon"),
        ("environment: {HCCL_BUFFSIZE=1024}", 3, "HCCL_BUFFSIZE=1024 has no value"),
        ("environment:\n  HCCL_BUFFSIZE=1024", 3, "environment: it must hold fields"),
        ("options: {enforce_eager}", 3, "enforce_eager has no value"),
        ("options:\n  --enforce-eager:", 4, "options.enforce_eager: it has no value"),
        ("options:\n  api_key: # to follow", 4, "options.api_key: it has no value"),
        ("options:\n  served_model_name:\n  - k3\n  -", 6, "an item of the list is empty"),
        ("cluster:\n  addresses:\n  # - 10.0.0.1", 4, "cluster.addresses: it has no value"),
        ("environment:\n  HCCL_BUFFSIZE:", 4, "write null to remove it"),
        ("draft:\n  # tokens: 3", 3, "draft: it has no value"),
        ("points:\n  chat:\n    roles:\n      both:", 6, "roles.both: it has no value"),
        ("drafts: null", 3, "did you mean draft?"),
        ("model: {quarrot: null}", 3, "did you mean quarot?"),
        ("options: {max_num_seq: null}", 3, "did you mean max_num_seqs?"),
        ("roles: {both: {options: {max_num_seq: null}}}", 3, "did you mean max_num_seqs?"),
        ("enviroment:\n  # A: 1", 3, "did you mean environment?"),
        ("model:\n  path: \u201c/data/x\u201d", 4, "use straight ones"),
        ("model:\n  path: /data/x\xa0", 4, "no-break spaces"),
        ("options:\n\xa0\xa0seed: 1", 4, "no-break spaces"),
        ("cluster:\n  addresses:\n  - 10.0.0.1\n  - 10.0.0.x", 6, "cluster.addresses.1: "),
        ("roles:\n  both:\n    pp_layer_partition: 47 46", 5, "pp_layer_partition.0: "),
        ("options: {seed: 1}\npoints:\n  a:\n    options: {max-num-seqs: many}", 6, "max_num_seqs: "),
        ("options: {additional_config: " + "[" * 40 + "]" * 40 + "}", 3, "nested more than 32 deep"),
    ],
    ids=lambda text: ascii(text)[:40],
)
def test_a_slip_is_named_with_its_line(read, more, line, message):
    with pytest.raises(CommandError, match=rf"mine\.yaml, line {line}\b") as error:
        read(more)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "flags", "start"),
    [
        ("roles:\n  decode:\n    tp: 5", [], "line 5: roles.decode.tp: "),
        (
            "roles:\n  prefill:\n    pp_layer_partition: [25, 25, 24, 18]",
            [],
            "line 5: roles.prefill.pp_layer",
        ),
        ("cluster:\n  addresses: [10.0.0.1]", [], "line 4: cluster.addresses: "),
        ("cluster:\n  port: 65535", [], "line 4: cluster.port: "),
        (
            "points:\n  a: {}\n  b:\n    options: {max-model-len: 2M}",
            ["--point=b"],
            "line 6: options.max_model",
        ),
        (
            "points:\n  a:\n    options: {max_model_len: 1M}",
            [],
            "line 5: options.max_model_len: a request of",
        ),
        ("environment:\n  VLLM_PP_LAYER_PARTITION: '1'", [], "line 4: roles.prefill.environment.VLLM_PP"),
        ("model:\n  path: models/k3", ["--format=compose"], "line 4: model.path: "),
        ("roles:\n  decode:\n    tp: 16", ["--set=roles.decode.tp=5"], None),  # The file is not at fault.
    ],
    ids=lambda x: ascii(x)[:30],
)
def test_so_is_one_that_shows_only_with_the_model_or_the_cluster(text, flags, start, tmp_path, capsys):
    (path := tmp_path / "mine.yaml").write_text(f"version: 2\nextends: a3-8node-pd\n{text}\n")
    assert main(["recipe", "render", str(path), *flags]) == 1
    message = capsys.readouterr().err
    assert f"mine.yaml, {start}" in message if start else "mine.yaml" not in message


@pytest.mark.parametrize(
    "text", ["# Ours\nversion: 3", "version: 2\nextends: a3-9node", "version: 2\nextends: 7"]
)
def test_so_is_a_wrong_version_or_parent(text, tmp_path):
    (path := tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(CommandError, match=r"mine\.yaml, line 2: (version|extends): "):
        loading.read(str(path))


@pytest.mark.parametrize("more", ["options: {api_key:s3cret}", "options:\n  api_key:s3cret"])
def test_the_message_does_not_quote_a_key(read, more):
    with pytest.raises(CommandError, match="line 3") as error:
        read(more)
    assert "s3cret" not in str(error.value)


@pytest.mark.parametrize(
    "section",
    [
        *("environment", "options", "model", "cluster", "connector", "roles", "points"),
        "options:\n  compilation_config",
        "roles:\n  decode:\n    environment",
        "roles:\n  decode:\n    options",
    ],
)
def test_a_section_that_is_all_comments_changes_nothing(read, section):
    assert read(f"{section}:\n      # A: 1", "a3-xpyd") == loading.read("a3-xpyd").at()


def test_an_empty_draft_is_none_where_there_was_none(read):
    assert read("draft:\n  # kind: mtp", "a3-4node") == loading.read("a3-4node").at()


@pytest.mark.parametrize("setting", ["options.api_key=", "draft=", "options.max_model_len=32,768"])
def test_a_slip_in_an_override_is_named(setting):
    with pytest.raises(CommandError, match=f"--set {setting.partition('=')[0]}"):
        loading.override(setting)


REMOVALS = {
    "options.max_num_seqs": "--max-num-seqs",
    "options.--reasoning-parser": "--reasoning-parser",
    "options.override_generation_config.top_k": "top_k",
    "environment.HCCL_BUFFSIZE": "HCCL_BUFFSIZE",
}


@pytest.mark.parametrize("is_override", [False, True], ids=["file", "override"])
@pytest.mark.parametrize(("field", "word"), REMOVALS.items())
def test_null_in_a_role_removes_the_shared_value_for_that_role(tmp_path, field, word, is_override):
    text = "version: 2\nextends: a3-pd\noptions: {override_generation_config: {top_k: 5, top_p: 0.5}}\n"
    change = loading.override(f"roles.decode.{field}=null")
    if not is_override:
        text += f"roles: {change['roles']}".replace("None", "null")
    (tmp_path / "parent.yaml").write_text(text)
    (path := tmp_path / "child.yaml").write_text("version: 2\nextends: parent.yaml")
    prefill, decode, *_ = processes(loading.read(str(path)).at(None, [change] * is_override))
    assert word in prefill.shell() and word not in decode.shell() and "top_p" in decode.shell()


def test_null_in_a_role_removes_an_option_of_the_draft_for_that_role(read):
    recipe = read("roles: {prefill: {draft_options: {draft_sample_method: null}}}", "a3-8node-pd")
    has_it = {(x.role, "draft_sample_method" in x.shell()) for x in processes(recipe) if x.server}
    assert has_it == {("prefill", False), ("decode", True)}


def test_a_later_value_outranks_a_role_s_null():
    changes = [loading.override(f"roles.both.options.max_num_seqs={value}") for value in ("null", 3)]
    assert loading.read("a3-1node").at(None, changes).roles["both"].options.max_num_seqs == 3
