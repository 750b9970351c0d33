"""Prefill on one server and decode on another, over the real Mooncake and vllm-router."""

import json
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support.disaggregation import (
    BLOCK,
    Counts,
    assert_all_free,
    assert_right,
    block_of,
    deploy,
    fine_tuned,
    hand_over,
    new_prompt,
    offer,
    role,
    send,
    wait_for,
)
from tests.support.published import FLOAT32, assert_published_outputs
from tests.support.serving import complete
from tests.support.speculation import speculate
from vllm_ascend_k3.errors import CommandError
from vllm_ascend_k3.fixtures import MODEL, drafts
from vllm_ascend_k3.platforms.host import launch_counts


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


MAX_SERVERS = 5
READERS = 2
# No read and no lease here runs out of time, however loaded the machine is.
SETTINGS = {"transfer_timeout": 120, "kv_lease_duration": 600, "num_workers": READERS}
NOT_ITS_OFFER = "the offer is not the one that prefill made"
GQA = speculate("dspark", 3, model=str(drafts.DSPARK_GQA))
MLA = speculate("dspark", 3, model=str(drafts.DSPARK_MLA))
ARGUMENTS = {
    "tp1": [],
    "tp2": ["-tp=2"],
    "mla": [MLA],
    "tp2-mla-replay": ["-tp=2", MLA, "--use-replayssm"],
    "gqa": [GQA],
    "tp2-gqa": ["-tp=2", GQA],
    "ngram-replay": [speculate("ngram", 3), "--use-replayssm"],
    "mtp": [speculate("mtp", 2)],
    "uncached": ["--no-enable-prefix-caching"],
}
# Prefill's and decode's.
PAIRS = [
    "tp1 tp1",
    "mla tp2-mla-replay",
    *map(long, ["tp2-mla-replay tp1", "tp1 ngram-replay", "mtp mtp", "tp2-gqa gqa"]),
]


@pytest.fixture(scope="module")
def deployment():
    with deploy() as deployment:
        yield deployment


@pytest.fixture(scope="module")
def server(deployment, tmp_path_factory):
    """Starts a server, or finds it among the last few that were asked for."""
    running = {}

    def get(kind, name):
        if (kind, name) not in running:
            if len(running) == MAX_SERVERS:
                deployment.stop(running.pop(next(iter(running))))
            model = drafts.with_mtp(MODEL, tmp_path_factory.mktemp("mtp")) if name == "mtp" else None
            [running[kind, name]] = deployment.start_servers(
                role(kind, *ARGUMENTS[name], model=model, **SETTINGS)
            )
        running[kind, name] = running.pop((kind, name))
        return running[kind, name]

    return get


@pytest.fixture
def pair(request, server):
    return list(map(server, ("prefill", "decode"), request.param.split()))


@pytest.fixture
def plain(server):
    return server("prefill", "tp1"), server("decode", "tp1")


@pytest.mark.parametrize(
    ("prefills", "decodes"),
    [
        ("tp1", "tp1"),
        long("tp1 tp2", "tp1 tp2"),
        long("tp2", "tp1"),
        long("tp1", "tp2"),
        long("mla", "tp2-mla-replay"),
        long("mtp", "mtp"),
    ],
)
def test_the_published_outputs_come_through_the_router(deployment, server, prefills, decodes):
    prefills = [server("prefill", name) for name in prefills.split()]
    decodes = [server("decode", name) for name in decodes.split()]
    router = deployment.start_router(prefills, decodes)
    before, each_before = Counts.of(*decodes), [Counts.of(decode) for decode in decodes]
    assert_published_outputs(router, FLOAT32, score_prompts=False)
    change = Counts.of(*decodes) - before
    assert (change.computed, change.fallbacks) == (20, 0)  # The last token of each prompt.
    assert all((Counts.of(d) - earlier).transferred for d, earlier in zip(decodes, each_before, strict=True))
    assert_all_free(*prefills, *decodes)
    deployment.stop(router)


@pytest.mark.parametrize("pair", [*PAIRS, long("uncached uncached")], indirect=True)
def test_the_last_prompt_token_enters_the_state_once(pair):
    prefill, decode = pair
    lengths = [1, 2, 5, BLOCK, BLOCK + 66]
    before = Counts.of(decode)
    assert_right(*(hand_over(prefill, decode, new_prompt(length)) for length in lengths))
    assert Counts.of(decode) - before == Counts(sum(lengths) - len(lengths), len(lengths), 0)
    assert_all_free(prefill, decode)


@pytest.mark.parametrize("pair", PAIRS, indirect=True)
def test_prefix_hits_on_either_side(pair):
    """Sent again, B + 1 tokens leave decode nothing to read, and B + 2 leave prefill one to compute."""
    prefill, decode = pair
    block = max(block_of(prefill), block_of(decode))
    text, before = new_prompt(block + 9), Counts.of(decode)
    prompts = [text[: block + tail] for tail in (1, 1, 2, 9)]
    assert_right(*(hand_over(prefill, decode, prompt) for prompt in prompts))
    change = Counts.of(decode) - before
    assert (change.computed, change.fallbacks) == (len(prompts), 0)
    hit = block - block % block_of(decode)
    assert change.transferred == block + sum(len(prompt) - 1 - hit for prompt in prompts[1:])
    assert_all_free(prefill, decode)


def test_decode_never_runs_a_prefill_kernel(plain):
    prefill, decode = plain

    def prefills():
        return [row for row in decode.call(launch_counts.PATH) if row["operator"] == "chunk_kda_fwd"]

    before, nbytes = prefills(), decode.metric("vllm:k3_transfer_bytes_total")
    hand_over(prefill, decode, new_prompt(11))
    assert prefills() == before
    kda_layer, mla_token = 4 * (3 * 3 * 512 + 4 * 128 * 128), 4 * 576
    assert decode.metric("vllm:k3_transfer_bytes_total") - nbytes == 3 * kda_layer + 10 * mla_token
    assert decode.metric("vllm:k3_transfer_seconds_sum") > 0


@pytest.mark.parametrize(
    "pair", ["mla tp2-mla-replay", long("tp2-mla-replay ngram-replay"), long("mtp mtp")], indirect=True
)
def test_handoffs_while_other_requests_speculate(pair):
    """vLLM pads a request with one token to go, on either side, with placeholders for drafts."""
    prefill, decode = pair
    accepted, before = decode.metric("vllm:spec_decode_num_accepted_tokens_total"), Counts.of(decode)
    lengths = (2, 3, 40, BLOCK + 1)
    with ThreadPoolExecutor() as pool:
        others = [
            pool.submit(complete, side, "object.__add__(self, other)\n" * 3, 60) for side in (prefill, decode)
        ]
        for side, other in zip(pair, others, strict=True):
            wait_for(lambda s=side, o=other: s.metric("vllm:num_requests_running") or o.done(), "it runs")
        handed = list(pool.map(lambda n: hand_over(prefill, decode, new_prompt(n), 8), lengths))
    change = Counts.of(decode) - before
    assert (change.transferred, change.fallbacks) == (sum(lengths) - len(lengths), 0)
    assert_right(*handed, *(other.result() for other in others))
    assert decode.metric("vllm:spec_decode_num_accepted_tokens_total") > accepted


def test_a_stop_token_on_prefill_does_not_end_the_handoff(plain):
    prefill, decode = plain
    prompt, before = new_prompt(20), Counts.of(decode)
    params = offer(prefill, prompt, stop_token_ids=list(range(128)))
    assert_right(complete(decode, prompt, kv_transfer_params=params))
    assert (Counts.of(decode) - before).transferred == 19


def assert_falls_back(decode, prompt, params, reason, cause):
    before, logged = Counts.of(decode, reason=reason), len(decode.log())
    assert_right(complete(decode, prompt, 4, kv_transfer_params=params))
    change = Counts.of(decode, reason=reason) - before
    assert (change.transferred, change.fallbacks) == (0, 1)
    assert cause in decode.log()[logged:]


def assert_is_followed(decode, prompt, params):
    before = Counts.of(decode)
    assert_right(complete(decode, prompt, 1, kv_transfer_params=params))
    assert Counts.of(decode) - before == Counts(len(prompt) - 1, 1, 0)


def test_a_peer_with_another_state_dtype_is_refused(deployment, plain):
    [prefill] = deployment.start_servers(role("prefill", "--mamba-ssm-cache-dtype=bfloat16"))
    prompt = new_prompt(30)
    assert_falls_back(plain[1], prompt, offer(prefill, prompt), "state_dtype", "state dtype is 'KDA bfloat16")
    assert_all_free(prefill)
    deployment.stop(prefill)


@pytest.mark.long
def test_a_fine_tune_with_the_same_name_and_config_is_refused(deployment, plain, tmp_path):
    [prefill] = deployment.start_servers(role("prefill", model=fine_tuned(MODEL, tmp_path)))
    prompt = new_prompt(30)
    assert_falls_back(plain[1], prompt, offer(prefill, prompt), "model", "the peer's model is")
    assert_all_free(prefill)
    deployment.stop(prefill)


@pytest.mark.parametrize(
    ("field", "value"), [("model", "another"), ("layout", "vllm-ascend A3 NZ"), ("protocol", 1)]
)
def test_a_peer_with_another_model_layout_or_protocol_is_refused(plain, field, value):
    prefill, decode = plain
    prompt = new_prompt(30)
    params = offer(prefill, prompt)
    edited = params | {"k3_identity": params["k3_identity"] | {field: value}}
    assert_falls_back(decode, prompt, edited, field, f"the peer's {field} is {value!r}")
    assert_is_followed(decode, prompt, params)
    assert_all_free(prefill)


@pytest.mark.parametrize(
    ("change", "reason", "cause"),
    [
        ({"k3_identity": None}, "offer", "not a K3 prefill's answer"),
        ({"k3_prompt": "0" * 64}, "prompt", "for another prompt"),
        ({"remote_block_ids": [[-1]] * 4}, "offer", "$.remote_block_ids"),
        ({"transfer_id": ["a list"]}, "offer", "$.transfer_id"),
        ({"remote_bootstrap_addr": "no address"}, "offer", "$.remote_bootstrap_addr"),
        ({"remote_block_ids": [[2**40]] * 4}, "transfer", "not among the peer's"),
        ({"remote_block_ids": [[1]]}, "transfer", "another cache layout"),
        ({"remote_engine_id": "restarted"}, "transfer", "not found"),
        ({"transfer_id": "unknown"}, "transfer", "expired"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_damaged_offer_is_not_followed(plain, change, reason, cause):
    prefill, decode = plain
    prompt = new_prompt(30)
    params = offer(prefill, prompt)
    assert_falls_back(decode, prompt, params | change, reason, cause)
    assert_is_followed(decode, prompt, params)
    assert_all_free(prefill, decode)


@pytest.mark.parametrize(
    ("pair", "taken"),
    [
        ("tp1 tp1", "remote_block_ids"),
        ("tp1 tp1", "transfer_id"),
        ("mla tp2-mla-replay", "remote_block_ids transfer_id"),
        long("tp2-mla-replay tp1", "remote_block_ids transfer_id"),
    ],
    indirect=["pair"],
)
def test_an_offer_with_parts_of_another_gets_no_state_and_ends_no_lease(pair, taken):
    """With both parts, it is the other offer with the digest of this prompt."""
    prefill, decode = pair
    prompts = new_prompt(20), new_prompt(20)
    ours, theirs = (offer(prefill, prompt) for prompt in prompts)
    edited = ours | {key: theirs[key] for key in taken.split()}
    assert_falls_back(decode, prompts[0], edited, "transfer", NOT_ITS_OFFER)
    assert_is_followed(decode, prompts[1], theirs)
    assert_is_followed(decode, prompts[0], ours)
    assert_all_free(prefill, decode)


def test_an_edited_offer_leaves_nothing_in_the_prefix_cache(plain):
    """A load that ends at a block boundary is cached, with its state."""
    prefill, decode = plain
    prompts = new_prompt(BLOCK + 1), new_prompt(BLOCK + 1)
    ours, theirs = (offer(prefill, prompt) for prompt in prompts)
    assert_falls_back(
        decode, prompts[0], theirs | {"k3_prompt": ours["k3_prompt"]}, "transfer", NOT_ITS_OFFER
    )
    later = complete(decode, prompts[0], 2)
    assert later.cached_tokens == BLOCK
    assert_right(later)
    complete(decode, prompts[0], 1, kv_transfer_params=ours)
    assert_is_followed(decode, prompts[1], theirs)
    assert_all_free(prefill, decode)


def test_an_edited_offer_that_decode_rejects_ends_no_lease(plain):
    prefill, decode = plain
    prompts = new_prompt(20), new_prompt(20)
    ours, theirs = (offer(prefill, prompt) for prompt in prompts)
    logged = len(decode.log())
    with pytest.raises(CommandError, match="400"):
        complete(decode, prompts[0], 5000, kv_transfer_params=ours | {"transfer_id": theirs["transfer_id"]})
    wait_for(lambda: NOT_ITS_OFFER in decode.log()[logged:], "prefill has refused")
    assert_is_followed(decode, prompts[1], theirs)
    assert_is_followed(decode, prompts[0], ours)
    assert_all_free(prefill, decode)


def test_an_edited_identity_does_not_pass_off_a_peer(plain):
    prefill, decode = plain
    prompt = new_prompt(20)
    params = offer(prefill, prompt)
    edited = params | {"k3_identity": params["k3_identity"] | {"draft": "one that decode would accept"}}
    assert_falls_back(decode, prompt, edited, "transfer", NOT_ITS_OFFER)
    assert_is_followed(decode, prompt, params)


# In the deployment's network, whose loopback has no such address until this adds it: another machine.
STRANGER = """
import fcntl, socket, struct, sys
alias = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton("10.9.9.9"))
fcntl.ioctl(socket.socket(), 0x8916, alias)
listener = socket.create_server(("10.9.9.9", 9999))
print(flush=True)
sys.stdin.read()
listener.setblocking(False)
try:
    listener.accept()
    sys.exit("contacted")
except BlockingIOError:
    pass
"""


def test_decode_contacts_no_machine_that_is_not_its_peer(deployment, plain):
    prefill, decode = plain
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", STRANGER], preexec_fn=deployment.network.enter, **pipes
    ) as stranger:
        assert stranger.stdout.readline()
        prompt = new_prompt(30)
        params = offer(prefill, prompt)
        elsewhere = params | {"remote_bootstrap_addr": "http://10.9.9.9:9999", "remote_engine_id": "other"}
        # Decode releases an offer that it refuses, and that of a request that it rejects.
        refused = elsewhere | {"k3_identity": params["k3_identity"] | {"model": "another"}}
        for edited in (refused, elsewhere):
            assert_falls_back(decode, prompt, edited, "peer", "'10.9.9.9' is neither this machine nor")
        with pytest.raises(CommandError, match="400"):
            complete(decode, prompt, 5000, kv_transfer_params=elsewhere)
        assert_is_followed(decode, prompt, params)
    assert stranger.returncode == 0


def test_an_offer_stays_with_its_cache_salt(plain):
    prefill, decode = plain
    prompt = new_prompt(30)
    params = offer(prefill, prompt, cache_salt="one client")
    assert_falls_back(decode, prompt, params, "prompt", "for another prompt")
    before = Counts.of(decode)
    assert_right(complete(decode, prompt, 1, kv_transfer_params=params, cache_salt="one client"))
    assert (Counts.of(decode) - before).transferred == 29


def test_an_offer_is_good_once(plain):
    prefill, decode = plain
    prompt = new_prompt(30)
    params = offer(prefill, prompt)
    complete(decode, prompt, kv_transfer_params=params)
    assert_all_free(prefill)
    complete(prefill, new_prompt(30))  # It takes the blocks.
    assert_falls_back(decode, prompt, params, "transfer", "expired")


def test_a_frozen_prefill_server_holds_up_no_other(server, plain):
    (frozen, decode), healthy = plain, server("prefill", "mla")
    hand_over(frozen, decode, new_prompt(5), 1)  # They have met, so the next ones get as far as a read.
    prompts = [new_prompt(5) for _ in range(READERS + 1)]
    offers = [offer(frozen, prompt) for prompt in prompts]

    def loading():
        return decode.metric("vllm:num_requests_kv_fetch_by_stage", stage="in_progress")

    with ThreadPoolExecutor(len(prompts)) as pool:
        send(frozen, signal.SIGSTOP)
        try:
            stuck = [
                pool.submit(complete, decode, prompt, 1, kv_transfer_params=params)
                for prompt, params in zip(prompts, offers, strict=True)
            ]
            wait_for(lambda: loading() == len(prompts), "decode reads from the frozen server")
            prompt = new_prompt(5)
            assert_is_followed(decode, prompt, offer(healthy, prompt))
            assert not any(future.done() for future in stuck)
        finally:
            send(frozen, signal.SIGCONT)
    assert_right(*(future.result() for future in stuck))
    assert_all_free(frozen, healthy, decode)


@pytest.mark.long
def test_decode_renews_the_lease_of_a_request_that_waits(deployment):
    """It waits for decode's one place until a younger lease, which nobody renews, has run out."""
    prefill, decode = deployment.start_servers(role("prefill"), role("decode", "--max-num-seqs=1"))
    expired = prefill.metric("vllm:k3_transfer_expired_leases_total")
    body = {"prompt": "a", "max_tokens": 2000, "n": 64, "ignore_eos": True}
    prompt = new_prompt(20)
    with ThreadPoolExecutor() as pool, closing(decode.stream("/v1/completions", body)) as in_the_way:
        next(in_the_way)
        waiting = pool.submit(complete, decode, prompt, 1, kv_transfer_params=offer(prefill, prompt))
        offer(prefill, new_prompt(20))
        wait_for(lambda: prefill.metric("vllm:k3_transfer_expired_leases_total") > expired, "a lease ends")
        assert not waiting.done()
    assert_right(waiting.result())
    assert Counts.of(decode).transferred == 19
    for each in (prefill, decode):
        deployment.stop(each)


def test_a_request_for_the_other_role_is_served_whole(plain):
    prefill, decode = plain
    assert_right(complete(prefill, new_prompt(9), kv_transfer_params={"do_remote_prefill": True}))
    assert_right(complete(decode, new_prompt(9), kv_transfer_params={"do_remote_decode": True}))


def test_a_request_that_decode_rejects_releases_its_blocks(plain):
    prefill, decode = plain
    prompt = new_prompt(30)
    with pytest.raises(CommandError, match="400"):
        complete(decode, prompt, max_tokens=5000, kv_transfer_params=offer(prefill, prompt))
    assert_all_free(prefill)


@pytest.mark.long
def test_vllm_s_own_connector_works_beside_ours_and_gets_nothing_from_it(deployment, plain):
    def stock(kind):
        config = {"kv_connector": "MooncakeConnector", "kv_role": kind, "engine_id": kind}
        config |= {
            "kv_load_failure_policy": "recompute",
            "kv_connector_extra_config": {"mooncake_protocol": "tcp"},
        }
        return role("both", f"--kv-transfer-config={json.dumps(config)}")

    prefill, decode = deployment.start_servers(stock("kv_producer"), stock("kv_consumer"))
    bootstrap = re.search(r"Bootstrap Server started at .*:(\d+)", prefill.log())[1]
    route = {"transfer_id": "1", "remote_engine_id": "kv_producer"}
    route["remote_bootstrap_addr"] = f"http://127.0.0.1:{bootstrap}"
    prompt = new_prompt(30)
    complete(prefill, prompt, 1, kv_transfer_params=route | {"do_remote_decode": True})
    assert_right(complete(decode, prompt, kv_transfer_params=route | {"do_remote_prefill": True}))
    assert prefill.metric("vllm:mooncake_bytes_transferred_sum") > 0

    prompt = new_prompt(30)
    params = offer(plain[0], prompt)
    assert_right(complete(decode, prompt, kv_transfer_params=params))
    assert "writes to no peer" in decode.log()
