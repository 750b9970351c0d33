"""Sends a server random prompts with vLLM's own load generator."""

import contextlib
import io
import os
from dataclasses import dataclass
from pathlib import Path

from vllm_ascend_k3.deploy.network import LOOPBACK
from vllm_ascend_k3.deploy.server import Server


@dataclass(frozen=True)
class Load:
    input_len: int
    output_len: int
    concurrency: int
    requests: int


def send(server: Server, model: Path, load: Load, trust_remote_code: bool) -> dict[str, float]:
    """The median times and the rates. Raises CommandError if a request fails, since they would mislead."""
    # The generator would send even its loopback requests to a proxy that the environment names.
    for name in ("no_proxy", "NO_PROXY"):
        os.environ[name] = LOOPBACK
    options = {
        "base-url": server.url,
        "model": server.call("/v1/models")["data"][0]["id"],
        "tokenizer": model,
        "dataset-name": "random",
        "random-input-len": load.input_len,
        "random-output-len": load.output_len,
        "max-concurrency": load.concurrency,
        "num-prompts": load.requests,
        "temperature": 0,
        # The same prompts for every server, and others for each load, in case prefixes are cached.
        "seed": hash(load) % 2**31,
    }
    flags = ["--disable-tqdm", *(["--trust-remote-code"] if trust_remote_code else [])]
    with contextlib.redirect_stdout(io.StringIO()):
        from vllm.benchmarks import serve
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        parser = FlexibleArgumentParser()
        serve.add_cli_args(parser)
        result = serve.main(
            parser.parse_args([*(f"--{name}={value}" for name, value in options.items()), *flags])
        )
    if result["failed"]:
        raise server.failure(
            f"{result['failed']} of {load.requests} requests of {load.input_len} tokens failed"
        )
    return {
        "ttft_ms": result["median_ttft_ms"],
        "tpot_ms": result["median_tpot_ms"],
        "output_tokens_per_s": result["output_throughput"],
        "total_tokens_per_s": result["total_token_throughput"],
    }
