"""A real server that spans nodes starts from its containers' commands, whichever node is first."""

import json
import os
import signal
import subprocess
import time
from contextlib import ExitStack, suppress

import pytest

from tests.support.containers import KEY, Container
from vllm_ascend_k3.cli import demo
from vllm_ascend_k3.deploy.network import private_network
from vllm_ascend_k3.recipes import loading
from vllm_ascend_k3.recipes.containers.container import groups
from vllm_ascend_k3.recipes.containers.startup import health_check, startup
from vllm_ascend_k3.recipes.rehearsal import KNOWN
from vllm_ascend_k3.recipes.scale_down import scaled_down

ROLES = {
    "headless": {"dp": 4},
    "external_lb": {"dp": 4, "external_lb": True},
    "pipeline": {"dp": 1, "pp": 4},
}
VARIABLES = demo.ENVIRONMENT | {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ASCEND_K3_BACKEND": "torch",
}


def kill(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@pytest.mark.long
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("kind", ROLES)
def test_the_last_node_waits_for_the_first_and_the_server_becomes_healthy(kind, tmp_path):
    changes = {"roles": {"both": ROLES[kind]}, "options": {"api_key": KEY, "language_model_only": True}}
    small = scaled_down(loading.read("a3-4node").at(None, [changes]), tmp_path)
    role = small.roles["both"].model_copy(update={"tp": 1})
    cluster = small.cluster.model_copy(update={"npus_per_node": 1})
    members = groups(small.model_copy(update={"roles": {"both": role}, "cluster": cluster}))["server"]
    assert len(members) == 2

    with ExitStack() as stack:
        inside = {"preexec_fn": stack.enter_context(private_network()).enter}
        log, started, checked = stack.enter_context((tmp_path / "log").open("w")), [], []
        for member in reversed(members):
            start, check = startup([member], KEY), member.health and health_check([member])
            variables = VARIABLES | start.environment
            container = Container("", "127.0.0.1", start.command, variables, member.has_key, {}, None, check)
            popen = {"stdout": log, "stderr": log, "start_new_session": True, **inside}
            started.append(container.start(tmp_path / str(member.process.node), record=False, **popen))
            stack.callback(kill, started[-1])
            checked += [container] * bool(check)

        while not all(container.is_healthy(tmp_path, **inside) for container in checked):
            assert all(process.poll() is None for process in started), (tmp_path / "log").read_text()[-5000:]
            time.sleep(2)
        request = json.dumps({"prompt": KNOWN[0], "max_tokens": 16, "temperature": 0})
        curl = [
            "curl",
            "-f",
            f"-HAuthorization: Bearer {KEY}",
            "-HContent-Type: application/json",
            "-d",
            request,
        ]
        url = f"http://127.0.0.1:{members[0].process.port}/v1/completions"
        assert json.loads(subprocess.check_output([*curl, url], **inside))["choices"][0]["text"] == KNOWN[1]
