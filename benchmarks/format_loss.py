"""Serves the demo model in each format on the host platform, and prints what each loses, as a table."""

import math
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from vllm_ascend_k3.checkpoint.folder import Checkpoint
from vllm_ascend_k3.checkpoint.quantize import quantize
from vllm_ascend_k3.deploy.server import serve
from vllm_ascend_k3.fixtures import MODEL

# The start of each of the language reference's longer topics, which the model was trained on.
PROMPTS = [list(text.encode()[:256]) for _, text in sorted(topics.items()) if len(text) > 2000][:16]
# The first is the baseline. Each has its format, whether it is rotated, and the server's arguments.
CASES = {
    "float32": ("float32", False, ["--dtype=float32"]),
    "bf16": ("bf16", False, []),
    "bf16, QuaRot": ("bf16", True, []),
    "mxfp4": ("mxfp4", False, []),
    "mxfp4, MXFP8 activations": ("mxfp4", False, ['--additional-config={"mxfp8_activations": true}']),
    "w4a16": ("w4a16", False, []),
    "fp8": ("fp8", False, []),
    "fp8, made at load": ("bf16", False, ["--quantization=fp8"]),
    "w8a8": ("w8a8", False, []),
    "w4a8": ("w4a8", False, []),
    "w4a8, QuaRot": ("w4a8", True, []),
    "w4a8-mxfp": ("w4a8-mxfp", False, []),
    "w4a8-mxfp, QuaRot": ("w4a8-mxfp", True, []),
}


def scores(format, rotate, arguments):
    """For each token of the prompts, its log probability and the token that the model liked best."""
    found = []
    with tempfile.TemporaryDirectory() as folder:
        quantize(Checkpoint(MODEL), Path(folder), format, rotate, lambda done, total: None)
        chip = "a5" if "mxfp" in format or "fp8" in f"{format}{arguments}" else "a3"
        with serve(Path(folder), arguments, {"VLLM_ASCEND_K3_SOC": chip}, forked=True) as server:
            server.wait_until_ready()
            for prompt in PROMPTS:
                reply = server.call(
                    "/v1/completions", {"prompt": prompt, "max_tokens": 1, "prompt_logprobs": 1}
                )
                for token, row in zip(prompt[1:], reply["choices"][0]["prompt_logprobs"][1:], strict=True):
                    found.append((row[str(token)]["logprob"], min(row, key=lambda t: row[t]["rank"])))
    return found


def main():
    print("| Format | Perplexity | Mean error of a log probability | Same best token |\n|---|---|---|---|")
    baseline = None
    for name, case in CASES.items():
        found = scores(*case)
        baseline = baseline or found
        pairs = list(zip(found, baseline, strict=True))
        perplexity = math.exp(-sum(logprob for logprob, _ in found) / len(found))
        error = sum(abs(ours[0] - exact[0]) for ours, exact in pairs) / len(pairs)
        agreement = sum(ours[1] == exact[1] for ours, exact in pairs) / len(pairs)
        print(f"| {name} | {perplexity:.4f} | {error:.4f} | {agreement:.1%} |", flush=True)


if __name__ == "__main__":
    main()
