"""What Moonshot AI's modeling code gives for the demo model in float32, and a server's distance from it."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean
from typing import NamedTuple

PUBLISHED = json.loads(Path(__file__).with_name("tiny-k3.expected.json").read_text())


class Tolerance(NamedTuple):
    mean_error: float
    # Below this margin between the two best tokens, rounding may choose either.
    near_tie: float
    # The cases that may take another path at a clear choice.
    strays: int


FLOAT32 = Tolerance(mean_error=0.001, near_tie=0.001, strays=0)
# In bfloat16 the published code itself strays once, on a prompt far from its training text.
BFLOAT16 = Tolerance(mean_error=0.03, near_tie=0.5, strays=1)
MEAN_ERROR = BFLOAT16.mean_error


def compare_with_published(case, tokens, logprobs, tolerance=BFLOAT16):
    """Whether greedy `tokens` stray from the case's at a clear choice, and each error before they part."""
    errors = []
    rows = zip(tokens, logprobs, case["greedy"], case["greedy_logprobs"], case["greedy_margins"], strict=True)
    for token, logprob, published_token, published_logprob, margin in rows:
        if token != published_token:
            return margin >= tolerance.near_tie, errors
        errors.append(abs(logprob - published_logprob))
    return False, errors


def _ask(server, case, tolerance, score_prompt):
    prompt = list(case["prompt"].encode())
    body = {"prompt": prompt, "max_tokens": len(case["greedy"]), "temperature": 0, "logprobs": 0}
    body |= {"return_token_ids": True} | ({"prompt_logprobs": 0} if score_prompt else {})
    [choice] = server.call("/v1/completions", body)["choices"]
    strays, errors = compare_with_published(
        case, choice["token_ids"], choice["logprobs"]["token_logprobs"], tolerance
    )
    if score_prompt:
        rows = zip(prompt[1:], choice["prompt_logprobs"][1:], case["prompt_logprobs"], strict=True)
        errors += [abs(row[str(token)]["logprob"] - published) for token, row, published in rows]
    return strays, errors


def assert_published_outputs(server, tolerance=BFLOAT16, alone=PUBLISHED, score_prompts=True):
    """Sends each case of `alone` by itself, and then all cases at once. Returns the mean error.

    The second round mixes prefill with decode, and hits the prefix cache. Behind a prefill/decode router,
    prompts cannot be scored.
    """
    answers = [(case, _ask(server, case, tolerance, score_prompts)) for case in alone]
    with ThreadPoolExecutor(len(PUBLISHED)) as pool:
        answers += pool.map(lambda case: (case, _ask(server, case, tolerance, False)), PUBLISHED)
    strays = {case["prompt"] for case, (strays, _) in answers if strays}
    assert len(strays) <= tolerance.strays, (
        f"these prompts get other tokens than the published ones: {strays}"
    )
    error = mean(error for _, (_, errors) in answers for error in errors)
    assert error < tolerance.mean_error, f"the log probabilities are off by {error:.4f} on average"
    return error
