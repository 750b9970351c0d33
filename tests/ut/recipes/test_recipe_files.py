"""Presets as users write them."""

import json

import pytest

from vllm_ascend_k3.cli import main
from vllm_ascend_k3.recipes.serve_flags import SERVE_FLAGS

MINE = """\
# Für den Cluster
version: 1
extends: a3-4node
cluster:
  addresses: [10.0.0.5, 10.0.0.6, 10.0.0.7, 10.0.0.8]
  interface: bond0
options:
  --max-num-seqs: 4
"""


@pytest.fixture
def run(tmp_path, capsys):
    def run(text, *arguments, action="render"):
        (path := tmp_path / "mine.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
        status, output = main(["recipe", action, str(path), *arguments]), capsys.readouterr()
        assert bool(status) == bool(output.err) != bool(output.out)
        return output.err or output.out

    return run


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_byte_order_mark_and_line_ends_change_nothing(run, encoding, newline):
    clean = run(MINE)
    assert "--max-num-seqs 4 " in clean and "HCCL_IF_IP=10.0.0.8" in clean
    assert run(MINE.replace("\n", newline).encode(encoding)) == clean


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("chp: a3", "chp: chp is no field; did you mean chip?"),
        ("roles: {both: {tpp: 8}}", "roles.both.tpp: tpp is no field; did you mean tp?"),
        ("roles: {prefil: {tp: 8}}", "roles.prefil: prefil is no role; did you mean prefill?"),
        ("options: {max-num-seq: 8}", "options.max_num_seq: max_num_seq is no flag of `vllm serve`; did you"),
        ("roles: {both: {options: {enforce_eagre: true}}}", "roles.both.options.enforce_eagre: "),
        ("draft: {kind: mla, tokns: 7}", "draft.tokns: tokns is no field; did you mean tokens?"),
        ("points: {fast: {}, big: {roles: {both: {db: 8}}}}", "at points.big: roles.both.db: "),
        (
            "options: {mm_encoder_tp_mode: Data}",
            "mm_encoder_tp_mode: Data is no choice of this flag; did you",
        ),
        ("chip:\xa0a3\nsummary: x", "no-break spaces"),
        ("model: {format: int4}", "model.format: it should be 'w4a8'"),
        ("model: {path: null}", "model.path: it is missing"),
        ("model: {path: --help}", "model.path: "),
        ("roles: {both: {tp: '16'}}", "roles.both.tp: it should be a valid integer; got '16'"),
        ("roles: {both: {tp: 020}}", "roles.both.tp: it should be a valid integer; got '020'"),
        ("roles: {both: {dp: 0}}", "roles.both.dp: "),
        ("options: {gpu_memory_utilization: 90}", "options.gpu_memory_utilization: "),
        ("environment: {TASK_QUEUE_ENABLE: off}", "environment.TASK_QUEUE_ENABLE: it must be text"),
        ("environment: {'A;B': 1}", "environment.A;B: "),
        (
            "environment: {VLLM_ASCEND_K3_LAYERS: stok}",
            "environment.VLLM_ASCEND_K3_LAYERS: got 'stok', expected",
        ),
        (
            "roles: {both: {environment: {VLLM_ASCEND_K3_LAYERS: 'none,kda'}}}",
            "roles.both.environment.VLLM_ASCEND_K3_LAYERS: got",
        ),
        ("environment: {VLLM_ASCEND_K3_LAYERS: 'kda,+router'}", "each name has one sign"),
        ("environment: {VLLM_ASCEND_K3_LAYERS: '+kda,-kda'}", "each name has one sign"),
        ("environment: {VLLM_ASCEND_K3_LAYERS: '-ruter'}", "got '-ruter'"),
        ("environment: {VLLM_ASCEND_K3_DENY: trition}", "environment.VLLM_ASCEND_K3_DENY: got 'trition'"),
        ('summary: "one\\ntwo"', "summary: "),
        ("options: {tensor_parallel_size: 8}", "options.tensor_parallel_size: it follows from a role's tp"),
        ("options: {pipeline_parallel_size: 4}", "options.pipeline_parallel_size: "),
        ("options: {seed: 1, --seed: 2}", "options: an option is given twice"),
        ("chip: a3\nchip: a5", "line 4: chip is given twice"),
        (
            "roles:\n\tboth: {}",
            "line 4: found character '\\t' that cannot start any token; indent with spaces",
        ),
        ("chip: !!python/object/apply:os.getcwd []", "line 3: could not determine a constructor"),
        ("chip: &a [*a]", "an alias holds itself"),
        (
            "a0: &a0 [0, 0]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)),
            "20,000 values",
        ),
        # Splits
        ("roles: {both: {tp: 5}}", "roles.both.tp: 5 does not divide the 96 MLA heads"),
        ("roles: {both: {tp: 32}}", "roles.both.tp: 32 is more than a node's 16 NPUs"),
        ("roles: {both: {dp: 3}}", "roles.both.dp: dp 3 times tp 16 does not divide the 896 experts"),
        (
            "roles: {both: {tp: 12}}\ndraft: {kind: mla, path: /d, tokens: 7}",
            "roles.both.tp: 12 does not divide the 64",
        ),
        ("roles: {decode: {tp: 16}}", "roles: give prefill and decode, or both alone"),
        (
            "roles: {both: null, prefill: {tp: 12}, decode: {tp: 8}}",
            "roles.decode.tp: one side's must divide",
        ),
        ("options: {decode_context_parallel_size: 3}", "options.decode_context_parallel_size: 3 does not"),
        ("draft: {kind: mla, path: /d, tokens: 16}", "draft.tokens: vllm-ascend's MLA verifies up to 15"),
        ("draft: {kind: gqa, tokens: 7}", "draft.path: it is missing"),
        ("draft: {kind: mtp, tokens: 1, replay: true}", "draft.replay: "),
        ("model: {format: mxfp4, quarot: false}", "model.format: A3 has no"),
        ("cluster: {addresses: [10.0.0.1]}", "cluster.addresses: the roles take 4 nodes; got 1"),
        ("cluster: {addresses: [10.0.0.1, 10.0.0.1, 10.0.0.2, 10.0.0.3]}", "10.0.0.1 is given twice"),
        ("cluster: {addresses: [node-1]}", "cluster.addresses.0: "),
        ("roles: {both: {count: 1000}}", "roles.both: the limit is 254 nodes"),
        # Memory
        ("roles: {both: {dp: 1}}", "roles.both.dp: the model does not fit on 16 NPUs"),
        ("options: {max_model_len: 1048576}", "options.max_model_len: a request of 1,048,576 tokens takes"),
        (
            "roles: {both: {options: {max_model_len: 2000000}}}",
            "roles.both.options.max_model_len: the model has",
        ),
        ("options: {kv_cache_memory_bytes: 50000000000}", "options.kv_cache_memory_bytes: "),
    ],
    ids=lambda text: text[:32],
)
def test_a_fault_is_named(run, more, message):
    assert message in run(f"version: 1\nextends: a3-4node\n{more}\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "a preset is a YAML mapping"),
        ("chip: a3", "version: it is missing"),
        ("version: '1'", "line 1: version: it must be a number, so write it without quotes"),
        ("version: 1\nextends:\xa0a3-pd\nchip: a3", "no-break spaces"),
        ("version:\xa01\nchip: a3", "no-break spaces"),
        ("version: 3", "version: it is 3, and this release reads 1 and 2"),
        (
            "version: 1\nextends: a3-4nodes",
            "extends: there is no such file, and a3-4nodes is no preset; did you",
        ),
        ("version: 1\nextends: mine.yaml", "none may lead back here"),
        (MINE.encode("cp1252"), "save the file as UTF-8"),
        ("#" * (1 << 21), "the limit is 1,048,576 bytes"),
    ],
    ids=lambda text: repr(text[:32]),
)
def test_a_file_that_is_no_preset_is_refused(run, text, message):
    assert message in run(text)


@pytest.mark.parametrize(
    ("action", "argument", "message"),
    [
        ("render", "--point=fast", "--point: fast is no operating point"),
        ("render", "--set=dp", "--set: expected FIELD=VALUE"),
        ("render", "--set=roles.both.pd=2", "roles.both.pd: "),
        ("render", "--node=4", "--node: the nodes are 0 to 3"),
        ("fit", "--context=0", "--context: "),
        ("fit", "--context=200000", "--context: options.max_model_len is 131,072"),
        ("rehearse", "--set=roles.both.tp=5", "roles.both.tp: "),
    ],
)
def test_a_bad_argument_is_named(run, action, argument, message):
    assert message in run(MINE, argument, action=action)


def test_parent_point_role_and_override_apply_in_that_order(run):
    text = """
version: 1
extends: a3-4node
options: {seed: 1, max_num_seqs: 1, max_model_len: 1000, reasoning_parser: null}
roles:
  both:
    options: {max-model-len: 3000}
points:
  small: {options: {max_num_seqs: 2, tool_call_parser: null}}
  large: {options: {max_num_seqs: 3}}
"""

    def command(*arguments):
        return " ".join(json.loads(run(text, "--json", *arguments))["processes"][0]["command"]) + " "

    assert all(x in command() for x in ("--seed 1 ", "--max-num-seqs 2 ", "--max-model-len 3000 "))
    assert "-parser" not in command() and "--tool-call-parser kimi_k3" in command("--point=large")
    assert "--max-num-seqs 3 " in command("--point=large")
    assert "--max-num-seqs 9 " in command("--point=large", "--set=options.max-num-seqs=9")


def test_the_list_of_flags_is_vllms(host_platform):
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from vllm_ascend_k3.recipes.commands import flags

    parser = ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())
    actions = parser._actions
    known = {flag for action in actions for flag in action.option_strings if flag.startswith("--")}
    names = {flag[2:].replace("-", "_") for flag in known - {"--help"} if not flag.startswith("--no-")}
    assert names == SERVE_FLAGS.keys()
    for action in actions:
        if choices := SERVE_FLAGS.get(action.dest):
            assert choices == sorted(map(str, action.choices))
    switches = {action.dest for action in actions if action.nargs == 0 and action.dest in names}
    switches -= {"headless", "data_parallel_multi_port_external_lb"}  # No preset can set these.
    assert set(flags(dict.fromkeys(switches, False))) <= parser._option_string_actions.keys()
