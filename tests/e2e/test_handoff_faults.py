"""The store as a prefix cache, and servers that freeze or die under a handoff."""

import os
import signal
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.disaggregation import (
    BLOCK,
    Counts,
    assert_all_free,
    assert_right,
    deploy,
    fine_tuned,
    hand_over,
    new_prompt,
    offer,
    role,
    send,
    wait_for,
)
from tests.support.serving import complete
from vllm_ascend_k3.errors import CommandError
from vllm_ascend_k3.fixtures import MODEL

SETTINGS = {"transfer_timeout": 3, "kv_lease_duration": 6}
EVICT = """
import os, sys
from mooncake.store import MooncakeDistributedStore
store = MooncakeDistributedStore()
assert store.setup("127.0.0.1", "P2PHANDSHAKE", 0, 1 << 20, "tcp", "", sys.argv[1]) == 0
os._exit(any([store.remove(key, True) for key in sys.argv[2:]]))
"""


@pytest.fixture(scope="module")
def deployment():
    with deploy(role("prefill", **SETTINGS), role("decode", **SETTINGS), store=True) as deployment:
        yield deployment


@pytest.fixture(scope="module")
def prefill(deployment):
    return deployment.servers["prefill"][0]


@pytest.fixture(scope="module")
def decode(deployment):
    return deployment.servers["decode"][0]


@pytest.fixture(scope="module")
def fresh(deployment):
    return deployment.start_servers(role("both"))[0]


@pytest.fixture
def victim(deployment):
    """A prefill server with the default lease."""
    return deployment.start_servers(role("prefill"))[0]


def fifty_prompts():
    return [new_prompt(BLOCK + 9 if i % 5 == 0 else 6 + i) for i in range(50)]


def stored(deployment, prompt):
    """Sends a prompt of two blocks and a half through the router, and returns its keys by cache group."""

    def keys():
        return set(deployment.store[0].text("/get_all_keys").split())

    before = keys()
    assert_right(complete(deployment.router, prompt, 2))
    assert_all_free(*deployment.servers["prefill"])  # A save holds its blocks.
    groups = defaultdict(list)
    for key in keys() - before:
        groups[key.split("@")[-2]].append(key)
    return groups


def test_a_fresh_server_gets_the_prefix_from_the_store(deployment, fresh):
    prompt = new_prompt(2 * BLOCK + 64)
    groups = stored(deployment, prompt)
    assert groups and all(key.startswith("k3-v2-") for keys in groups.values() for key in keys)
    completion = complete(fresh, prompt + new_prompt(5), 4)
    assert completion.cached_tokens == 2 * BLOCK
    assert_right(completion)


@pytest.mark.parametrize("lost", ["a state", "the pages"])
def test_a_hit_needs_the_pages_and_the_state(deployment, fresh, lost):
    prompt = new_prompt(2 * BLOCK + 64)
    *states, pages = (keys for _, keys in sorted(stored(deployment, prompt).items()))
    assert len(states) == 3 and len(pages) == 2
    command = [
        sys.executable,
        "-c",
        EVICT,
        deployment.store_address,
        *(pages if lost == "the pages" else states[1]),
    ]
    environment = os.environ | {"MC_FORCE_TCP": "1"}
    subprocess.run(command, env=environment, preexec_fn=deployment.network.enter, check=True)
    completion = complete(fresh, prompt, 4)
    assert completion.cached_tokens == 0
    assert_right(completion)


@pytest.mark.parametrize("weights", ["dummy", pytest.param("fine-tuned", marks=pytest.mark.long)])
def test_a_server_with_other_weights_shares_nothing_in_the_store(deployment, fresh, weights, tmp_path):
    ours, theirs = new_prompt(2 * BLOCK + 64), new_prompt(2 * BLOCK + 64)
    stored(deployment, ours)
    is_dummy = weights == "dummy"
    model = None if is_dummy else fine_tuned(MODEL, tmp_path)
    [other] = deployment.start_servers(role("both", *["--load-format=dummy"] * is_dummy, model=model))
    assert [complete(other, prompt, 1).cached_tokens for prompt in (ours, theirs)] == [0, 0]
    assert_all_free(other)  # It has saved its states.
    deployment.stop(other)
    assert_right(completion := complete(fresh, theirs, 4))
    assert completion.cached_tokens == 0


@pytest.mark.long
def test_a_load_from_a_frozen_store_ends_with_its_first_timeout(deployment, prefill):
    [loader] = deployment.start_servers(role("both", **SETTINGS))
    for prompt in (new_prompt(BLOCK + 9), long := new_prompt(15 * BLOCK + 9)):
        complete(prefill, prompt, 1)
        assert_all_free(prefill)
        if prompt is not long:  # They have met, so the next load gets as far as a read.
            assert complete(loader, prompt, 1).cached_tokens == BLOCK
    send(owner := deployment.store[1], signal.SIGSTOP)
    try:
        assert_right(complete(loader, long, 2))
        assert "The store was silent" in loader.log()
    finally:
        send(owner, signal.SIGCONT)
        deployment.stop(loader)


def test_a_lease_that_ran_out_frees_the_blocks_and_voids_the_offer(prefill, decode):
    prompt, before = new_prompt(40), Counts.of(decode)
    assert_all_free(prefill)
    expired = prefill.metric("vllm:k3_transfer_expired_leases_total")
    params = offer(prefill, prompt)
    assert prefill.metric("vllm:kv_cache_usage_perc") > 0
    assert_all_free(prefill)
    assert prefill.metric("vllm:k3_transfer_expired_leases_total") == expired + 1
    complete(prefill, new_prompt(40), 1)  # It takes the blocks.
    assert_right(complete(decode, prompt, 4, kv_transfer_params=params))
    assert (Counts.of(decode) - before).fallbacks == 1


def test_a_batch_of_prompts_or_of_samples_shares_no_state(deployment, prefill, decode):
    """A router passes on one offer, however many sequences the request has."""
    prompts = [new_prompt(12), new_prompt(12)]
    texts = [complete(deployment.router, prompt, 6).text for prompt in prompts]
    body = {"prompt": prompts, "n": 2, "max_tokens": 6, "temperature": 1, "top_k": 1}
    choices = deployment.router.call("/v1/completions", body)["choices"]
    assert [choice["text"] for choice in choices] == [texts[0], texts[0], texts[1], texts[1]]
    assert_all_free(prefill, decode)


def test_a_prefill_server_that_freezes_or_dies_during_a_transfer(victim, decode):
    def fails_over(interrupt):
        prompt, before = new_prompt(BLOCK + 20), Counts.of(decode)
        params = offer(victim, prompt)
        send(victim, signal.SIGSTOP)
        with ThreadPoolExecutor() as pool:
            completion = pool.submit(complete, decode, prompt, 4, kv_transfer_params=params)
            interrupt(completion)
        assert_right(completion.result())
        assert (Counts.of(decode) - before).fallbacks == 1
        assert_all_free(decode)

    def kill_once_decode_waits(completion):
        wait_for(lambda: decode.metric("vllm:kv_cache_usage_perc") or completion.done(), "decode has blocks")
        send(victim, signal.SIGKILL)

    failures = decode.metric("vllm:k3_transfer_failures_total")
    for _ in ("before they have met", "during the read"):
        fails_over(lambda completion: None)
        send(victim, signal.SIGCONT)
        wait_for(lambda: transfers(victim, decode), "transfers work again")
    fails_over(kill_once_decode_waits)
    assert decode.metric("vllm:k3_transfer_failures_total") >= failures + 3


def transfers(prefill, decode):
    before = Counts.of(decode)
    assert_right(hand_over(prefill, decode, new_prompt(10)))
    return (Counts.of(decode) - before).transferred == 9


def test_killing_prefill_loses_no_request_that_decode_received(victim, decode):
    prompts, before = fifty_prompts(), Counts.of(decode)
    with ThreadPoolExecutor(10) as pool:
        offers = list(pool.map(lambda prompt: offer(victim, prompt), prompts))
        futures = [
            pool.submit(complete, decode, prompt, 4, kv_transfer_params=params)
            for prompt, params in zip(prompts, offers, strict=True)
        ]
        futures[10].result()
        send(victim, signal.SIGKILL)
    assert_right(*(future.result() for future in futures))
    change = Counts.of(decode) - before
    assert change.transferred and change.fallbacks
    assert_all_free(decode)


@pytest.mark.long
def test_the_router_outlives_one_of_two_prefill_servers(deployment, prefill, victim, decode):
    router = deployment.start_router([prefill, victim], [decode])
    finished = decode.metric("vllm:request_success_total")
    with ThreadPoolExecutor(10) as pool:
        futures = [pool.submit(complete, router, prompt, 4) for prompt in fifty_prompts()]
        futures[10].result()
        send(victim, signal.SIGKILL)
    served = [future.result() for future in futures if not isinstance(future.exception(), CommandError)]
    assert_right(*served)
    assert len(served) == decode.metric("vllm:request_success_total") - finished >= 25
    assert_all_free(prefill, decode)


@pytest.mark.long
def test_killing_the_store_loses_no_request(deployment, prefill, decode, fresh):
    """The last here, since it leaves no store. Some of its prompts are in there."""
    prompts = fifty_prompts()
    for prompt in prompts[::10]:
        complete(fresh, prompt, 1)
    assert_all_free(fresh)
    loaded = prefill.metric("vllm:external_prefix_cache_hits_total")
    with ThreadPoolExecutor(10) as pool:
        futures = [pool.submit(complete, deployment.router, prompt, 4) for prompt in prompts]
        futures[10].result()
        for process in deployment.store:
            send(process, signal.SIGKILL)
    assert_right(*(future.result() for future in futures))
    assert prefill.metric("vllm:external_prefix_cache_hits_total") > loaded
    assert_all_free(prefill, decode, seconds=90)
