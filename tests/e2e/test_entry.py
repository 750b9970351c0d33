"""What each HTTP port of a deployment with a router offers, and to whom."""

import json
from dataclasses import replace

import httpx
import psutil
import pytest

from tests.support.serving import CHECKS, complete
from vllm_ascend_k3.cli import demo
from vllm_ascend_k3.deploy.topology import Role, deployed
from vllm_ascend_k3.errors import CommandError
from vllm_ascend_k3.fixtures import MODEL
from vllm_ascend_k3.recipes import loading, scale_down
from vllm_ascend_k3.recipes.launching import running

pytestmark = pytest.mark.long

KEY = "sk-Right.key_1"
PROMPT = {"prompt": demo.PROMPT, "max_tokens": 2}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "model": "kimi-k3"}
BODIES = {
    "/v1/completions": PROMPT,
    "/v1/chat/completions": CHAT,
    "/v1/messages": CHAT,
    "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
}
ROLES = {
    "a3-pd": {"prefill": {"tp": 1}, "decode": {"tp": 1}},
    "a3-1node": {"both": {"count": 2, "tp": 1}},
}


def status(server, path, body=None, key=None):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    with httpx.Client(trust_env=False, timeout=600, headers=headers) as client:
        return client.request("POST" if body else "GET", server.url + path, json=body).status_code


@pytest.fixture(scope="module", params=ROLES)
def deployment(request, tmp_path_factory):
    recipe = loading.read(request.param).at(
        None, [{"roles": ROLES[request.param], "options": {"api_key": KEY}}]
    )
    small = scale_down.scaled_down(recipe, tmp_path_factory.mktemp("model"))
    with running(small, demo.ENVIRONMENT | {CHECKS: "0"}) as deployment:
        yield deployment


@pytest.mark.parametrize("path", BODIES)
def test_the_right_key_is_served(deployment, path):
    assert status(deployment.front, path, BODIES[path], KEY) == 200


def test_a_choice_is_kept_through_the_router(deployment):
    body = {"prompt": demo.PROMPT, "structured_outputs": {"choice": ["yes", "no"]}}
    assert deployment.front.call("/v1/completions", body)["choices"][0]["text"] in ("yes", "no")


def test_a_chats_prefix_keeps_it_on_a_server_that_is_busy(deployment):
    """The router compares tokens, which it must get from servers that ask for the key."""
    if "both" not in deployment.servers:
        pytest.skip("there is only one prefill server")
    chat = CHAT | {"messages": [{"role": "user", "content": demo.PROMPT * 30}]}
    events = deployment.front.stream("/v1/chat/completions", chat | {"max_tokens": 1500, "ignore_eos": True})
    next(events)
    usage = deployment.front.call("/v1/chat/completions", chat)["usage"]
    events.close()
    assert usage["prompt_tokens_details"]["cached_tokens"] > 0


def test_health_needs_no_key_and_the_models_do(deployment):
    assert [status(deployment.front, path) for path in ("/health", "/liveness", "/readiness")] == [200] * 3
    assert [status(deployment.front, "/v1/models", key=key) for key in (KEY, None)] == [200, 401]


@pytest.mark.parametrize("key", [None, KEY.lower()])
def test_no_port_generates_without_the_key(deployment, key):
    inner = [deployment.router, *(server for servers in deployment.servers.values() for server in servers)]
    for path, body in BODIES.items():
        assert {status(server, path, body, key) for server in (deployment.front, *inner)} == {401}, path
    assert {status(server, "/invocations", PROMPT, key) for server in inner} == {401}
    assert status(deployment.front, "/invocations", PROMPT, key) == 404


def test_the_key_is_in_no_command_line_and_no_log(deployment):
    commands = [child.cmdline() for child in psutil.Process().children(recursive=True)]
    logs = [server.log() for servers in deployment.servers.values() for server in servers]
    assert KEY not in json.dumps([commands, logs, deployment.router.log()])


def test_a_reply_streams(deployment):
    """The first token arrives while the rest are still to be computed."""
    decoders = deployment.servers.get("decode") or deployment.servers["both"]
    events = deployment.front.stream("/v1/completions", PROMPT | {"max_tokens": 1500, "ignore_eos": True})
    before = sum(server.metric("vllm:generation_tokens_total") for server in decoders)
    next(events)
    assert sum(server.metric("vllm:generation_tokens_total") for server in decoders) - before < 1500
    events.close()


def test_deployed_takes_the_key_from_its_environment():
    environment = demo.ENVIRONMENT | {CHECKS: "0", "VLLM_API_KEY": KEY}
    with deployed(MODEL, [Role("prefill"), Role("decode")], environment) as deployment:
        assert complete(deployment.router, demo.PROMPT, 16).text == " conditional exe"
        [decode] = deployment.servers["decode"]
        assert decode.metric("vllm:k3_transfer_tokens_total") == 29
        for server, path in ((deployment.router, "/v1/completions"), (decode, "/invocations")):
            with pytest.raises(CommandError, match="401"):
                replace(server, api_key=None).call(path, PROMPT)
