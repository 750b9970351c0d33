"""`vllm-router` for servers that have an API key, which is in VLLM_API_KEY.

To prefill and decode servers the router sends its own key in place of the client's, so it must check the
client's itself. It has a setting for that, but no flag.
"""

import os
import sys

from vllm_router.launch_router import launch_router, parse_router_args

from vllm_ascend_k3.deploy.server import KEY_VARIABLE


def main() -> None:
    args = parse_router_args(sys.argv[1:])
    args.api_key = os.environ["OPENAI_API_KEY"] = os.environ[KEY_VARIABLE]
    servers = [*args.worker_urls, *(url for url, _ in args.prefill_urls), *args.decode_urls]
    args.api_key_validation_urls = [f"{url}/v1/models" for url in servers]
    launch_router(args)


if __name__ == "__main__":
    main()
