"""A real `vllm serve` on a mocked NPU."""

import contextlib
import os
import tempfile
from unittest.mock import patch

from tests.support.ascend import environment
from vllm_ascend_k3.deploy.server import serve

FLAGS = (
    "--max-model-len=1024",
    "--max-num-seqs=10",
    "--max-num-batched-tokens=512",
    f"--kv-cache-memory-bytes={48 << 20}",
    '--compilation-config={"cudagraph_capture_sizes": [1, 10]}',
    # These would compile for a device, and pin the host's threads.
    '--kernel-config={"enable_jit_warmup": false}',
    '--additional-config={"enable_cpu_binding": false}',
)
PARSER = "--reasoning-parser=kimi_k3"  # As in the presets.


@contextlib.contextmanager
def running(chip, model, *flags, **variables):
    """A ready `deploy.server.Server` on loopback, with `url`, `log()`, `call()` and `metric()`.

    `flags` follow `FLAGS`, and so replace them. A server that fails raises `CommandError`, which quotes the
    log's first exception and names its file.
    """
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        # vllm-ascend writes a file into the working directory.
        with patch.dict(os.environ, environment.variables(chip), clear=True), contextlib.chdir(folder):
            server = stack.enter_context(serve(model, [*FLAGS, *flags], variables))
        server.wait_until_ready()
        yield server


def assert_a_choice_is_kept(server):
    # Left alone, the model goes on with " conditional".
    body = {"prompt": 'The "if" statement is used for', "structured_outputs": {"choice": ["12", "345"]}}
    [choice] = server.call("/v1/completions", body)["choices"]
    assert choice["text"] in ("12", "345") and choice["finish_reason"] == "stop"
