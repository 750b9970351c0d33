"""`compare` against a scripted server, for what a real one cannot do. test_demo.py has real ones."""

import json
import random
import threading
import zlib
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from vllm_ascend_k3 import cli

_RANDOM = random.Random(0)
SIGNALS = [[_RANDOM.random() for _ in range(16)] for _ in range(1009)]
NOISES = [[_RANDOM.gauss(0, 1) for _ in range(16)] for _ in range(1009)]


@dataclass
class Model:
    """Its prediction depends on the last three tokens. A word is a token, as is roughly so for K3."""

    noise: float = 0.02
    fault: object = lambda prompt, position: 0  # More noise, at this position.
    spread: float = 8
    block: int = 768
    max_model_len: int = 131072
    key: str = ""
    is_router: bool = False
    counts: str = "hits"  # What `cached_tokens` holds; or "transfers", or "nothing".
    first_token: int = 0
    edit: object = lambda reply: reply
    bodies: list = field(default_factory=list)

    def predict(self, tokens, position, prompt):
        context = SIGNALS[hash(tuple(tokens[max(position - 3, 0) : position])) % len(SIGNALS)]
        rounding = NOISES[hash((self.noise, len(prompt), position)) % len(NOISES)]
        size = self.noise + self.fault(prompt, position)
        logits = [self.spread * x + size * noise - 20 for x, noise in zip(context, rounding, strict=True)]
        return dict(sorted(enumerate(logits), key=lambda item: -item[1])[:10])

    def complete(self, body):
        prompt = body["prompt"]
        if isinstance(prompt, str):
            prompt = [self.first_token + zlib.crc32(word.encode()) % 1000 for word in prompt.split()]
        assert len(prompt) + body["max_tokens"] <= self.max_model_len
        is_warm = any(earlier["cache_salt"] == body["cache_salt"] for earlier in self.bodies)
        self.bodies.append(body)
        tokens, rows = list(prompt), []
        for _ in range(body["max_tokens"]):
            rows.append(self.predict(tokens, len(tokens), prompt))
            tokens.append(next(iter(rows[-1])))
        choice = {
            "prompt_token_ids": prompt,
            "token_ids": tokens[len(prompt) :],
            "logprobs": {"top_logprobs": [{f"token_id:{k}": v for k, v in row.items()} for row in rows]},
        }
        if "prompt_logprobs" in body:
            rows = [self.predict(prompt, i, prompt) for i in range(1, len(prompt))]
            choice["prompt_logprobs"] = [None, *({k: {"logprob": v} for k, v in x.items()} for x in rows)]
        hit = is_warm * ((len(prompt) - 1) // self.block * self.block)
        cached = {"hits": hit, "transfers": len(prompt) - 1, "nothing": None}[self.counts]
        return self.edit({"choices": [choice], "usage": {"prompt_tokens_details": {"cached_tokens": cached}}})


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        model = self.server.model
        if self.path == "/v1/models":
            self.answer(200, {"data": [{"id": "k3", "max_model_len": model.max_model_len}]})
        else:
            self.answer(405 if model.is_router else 200, {})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.answer(200, self.server.model.complete(body))

    def answer(self, status, body):
        key = self.server.model.key
        self.send_response(401 if key and self.headers["Authorization"] != f"Bearer {key}" else status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 32


@contextmanager
def serving(model):
    with Server(("127.0.0.1", 0), Handler) as server:
        server.model = model
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1/"
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """The record of a `Model()`."""
    path = tmp_path_factory.mktemp("records") / "base.json"
    with serving(Model()) as url:
        assert cli.main(["compare", url, "--save", str(path)]) == 0
    return str(path)


@pytest.fixture
def compare(capsys, tmp_path, monkeypatch):
    """Serves each `Model` among the arguments. Gives the exit status and all that was printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)

    def run(*arguments):
        with ExitStack() as stack:
            words = [stack.enter_context(serving(x)) if isinstance(x, Model) else x for x in arguments]
            status = cli.main(["compare", *words])
        printed = "".join(capsys.readouterr())
        assert "Traceback" not in printed
        return status, printed

    return run


def test_urls_and_records_mix_and_a_record_sets_the_prefix(compare, base):
    assert compare(Model(), "--save", "a.json", "--prefix-tokens=1536")[0] == 0
    other = Model(noise=0.025)
    status, printed = compare(other, "a.json")
    assert status == 0 and printed.count("12 times, for up to 1536 of 1536") == 2
    status, printed = compare("a.json", base)
    assert status == 2 and "the same --prefix-tokens" in printed


def test_only_the_prefix_part_may_hit_a_cache_even_of_an_earlier_run(compare):
    model = Model()
    assert compare(model, model)[0] == 0
    assert len({body["cache_salt"] for body in model.bodies}) == len(model.bodies) - 2 * 12


@pytest.mark.parametrize(
    ("fault", "start"),
    [
        (lambda prompt, i: 0.5 * (i >= 20), "`prefill text 1`, at prompt token 21 of"),
        (lambda prompt, i: 4 * (i % 16 == 0), "`prefill text 1`, at prompt token 17 of"),
        (
            lambda prompt, i: 4 * (i > len(prompt)),
            "at output token 2, after a prompt of",
        ),
        (lambda prompt, i: 4 * (len(prompt) > 3072), "`prefix request 1`, at output token 1"),
    ],
)
def test_it_says_where_a_difference_starts(compare, base, fault, start):
    status, printed = compare(base, Model(noise=0.021, fault=fault))
    assert status == 1 and start in printed


def test_a_few_tokens_may_go_to_other_experts(compare, base):
    rerouted = Model(noise=0.021, fault=lambda prompt, i: 1.5 * (len(prompt) == 400 and i % 100 == 0))
    assert compare(base, rerouted)[0] == 0


def test_the_limit_follows_the_steadier_server(compare, base):
    assert compare(Model(noise=0.15), Model(noise=0.16))[0] == 0
    assert compare(base, Model(noise=0.3))[0] == 1


def test_a_router_is_asked_only_what_it_hands_over(compare, base):
    router = Model(noise=0.021, is_router=True, counts="transfers")
    status, printed = compare(base, router)
    assert status == 0 and "B has no prompt log probabilities" in printed and "B does not say" in printed
    assert not any("prompt_logprobs" in body or len(body["prompt"]) == 1 for body in router.bodies)
    assert compare(base, Model(noise=0.5, is_router=True))[0] == 1


def test_a_short_model_gets_a_shorter_prefix(compare):
    status, printed = compare(Model(max_model_len=512, block=128), Model(block=128))
    assert status == 0 and "384 of 384" in printed


def without(key):
    return lambda reply: reply["choices"][0].update({key: None}) or reply


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block": 6144}, "neither server hit its prefix cache"),
        ({"spread": 0.01, "noise": 0}, "no fault would show"),
        ({"noise": 3}, "no fault would show"),
        ({"noise": float("nan")}, "finite number"),
        ({"max_model_len": 256}, "takes 256 tokens"),
        ({"edit": without("logprobs")}, "no token ids or no log probabilities"),
        ({"edit": without("token_ids")}, "no token ids or no log probabilities"),
        ({"key": "secret"}, "put its API key in VLLM_API_KEY"),
    ],
)
def test_it_does_not_pass_what_it_cannot_judge(compare, options, message):
    status, printed = compare(Model(**options), "--save", "a.json")
    if status == 0:
        status, printed = compare("a.json", "a.json")
    assert status == 2 and message in printed


def test_long_blocks_and_no_cache_each_have_a_way(compare):
    assert compare(Model(block=6144), Model(block=6144), "--prefix-tokens=12288")[0] == 0
    status, printed = compare(Model(block=6144), Model(block=6144), "--prefix-tokens=0")
    assert status == 0 and "No prefix hit was tried" in printed


def test_other_tokenizers_are_not_compared(compare, base):
    status, printed = compare(base, Model(first_token=1))
    assert status == 2 and "tokenizers differ" in printed


def test_the_key_is_sent_and_never_shown(compare, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_API_KEY", "secret\n")
    status, printed = compare(Model(key="secret"), "--save", "a.json")
    assert status == 0 and "secret" not in printed + (tmp_path / "a.json").read_text()
    status, printed = compare("http://user:secret@127.0.0.1:1", "a.json")
    assert status == 2 and "secret" not in printed


def test_a_recording_that_fails_keeps_the_old_record(compare, tmp_path):
    (tmp_path / "a.json").write_text("old")
    assert compare(Model(edit=without("logprobs")), "--save", "a.json")[0] == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_damaged_record_is_named(compare, tmp_path):
    compare(Model(), "--save", "a.json")
    text = (tmp_path / "a.json").read_text()
    record = json.loads(text)

    def keeping(wanted):
        return json.dumps(record | {"requests": [x for x in record["requests"] if wanted(x["name"])]})

    for content, status, message in [
        ("\ufeff" + json.dumps(record, indent=2, sort_keys=True).replace("\n", "\r\n"), 0, "They agree"),
        (text[:5000], 2, "b.json is damaged"),
        ("[" * 100_000, 2, "b.json is damaged"),
        ('{"version": 1}', 2, "b.json is not a record"),
        (json.dumps(record | {"version": 2}), 2, "version 2, and this reads 1"),
        (keeping(lambda name: name != "prefill long"), 0, "Only one side has these requests: prefill long"),
        (keeping(lambda name: False), 2, "incomplete"),
        (keeping(lambda name: not name.startswith("batch")), 2, "batch has only 0 tokens"),
    ]:
        (tmp_path / "b.json").write_text(content)
        got, printed = compare("a.json", "b.json")
        assert got == status and message in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["localhost:8000", "b.json"], "a URL starts with http://"),
        (["a.json", "--save", "b.json"], "--save records a server"),
        (["ftp://127.0.0.1", "--save", "b.json"], "expected a URL"),
        ([Model(), "--save", "absent/b.json"], "cannot write"),
        ([Model(), "--save", "b.json", "--model", "k2"], "serves k3, and not k2"),
        ([".", "."], "cannot read ."),
    ],
)
def test_bad_arguments_are_named(compare, tmp_path, arguments, message):
    status, printed = compare(*arguments)
    assert status == 2 and message in printed and not list(tmp_path.iterdir())
