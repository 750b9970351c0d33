"""A real `vllm serve` on a mocked NPU, and its distance from what the published model gives."""

import contextlib
import json
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from statistics import mean
from unittest.mock import patch

from tests.support.ascend import environment
from vllm_ascend_k3.deploy.server import serve

# From Moonshot AI's modeling code, in float32.
PUBLISHED = json.loads((environment.ROOT / "tests/support/tiny-k3.expected.json").read_text())
# In bfloat16. Below that margin between the two best tokens, rounding may choose either.
MEAN_ERROR, NEAR_TIE = 0.03, 0.5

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


def compare_with_published(case, tokens, logprobs):
    """Whether greedy `tokens` stray from the case's at a clear choice, and each error before they part."""
    errors = []
    rows = zip(tokens, logprobs, case["greedy"], case["greedy_logprobs"], case["greedy_margins"], strict=True)
    for token, logprob, published_token, published_logprob, margin in rows:
        if token != published_token:
            return margin >= NEAR_TIE, errors
        errors.append(abs(logprob - published_logprob))
    return False, errors


def _ask(server, case, score_prompt):
    prompt = list(case["prompt"].encode())
    body = {"prompt": prompt, "max_tokens": len(case["greedy"]), "temperature": 0, "logprobs": 0}
    body |= {"return_token_ids": True, "prompt_logprobs": 0 if score_prompt else None}
    [choice] = server.call("/v1/completions", body)["choices"]
    strays, errors = compare_with_published(case, choice["token_ids"], choice["logprobs"]["token_logprobs"])
    if score_prompt:
        rows = zip(prompt[1:], choice["prompt_logprobs"][1:], case["prompt_logprobs"], strict=True)
        errors += [abs(row[str(token)]["logprob"] - published) for token, row, published in rows]
    return strays, errors


def assert_published_outputs(server, alone=PUBLISHED):
    """Sends each case of `alone` by itself, with its prompt scored, and then all cases at once.

    One case may stray, in both rounds: the published code itself does so in bfloat16. Returns the mean error.
    """
    answers = [(case, _ask(server, case, score_prompt=True)) for case in alone]
    with ThreadPoolExecutor(len(PUBLISHED)) as pool:
        answers += pool.map(lambda case: (case, _ask(server, case, score_prompt=False)), PUBLISHED)
    strays = {case["prompt"] for case, (strays, _) in answers if strays}
    assert len(strays) <= 1, f"these prompts get other tokens than the published ones: {strays}"
    error = mean(error for _, (_, errors) in answers for error in errors)
    assert error < MEAN_ERROR, f"the log probabilities are off by {error:.4f} on average"
    return error
