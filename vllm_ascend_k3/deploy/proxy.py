"""nginx on the port that clients call, which offers inference and health and nothing else.

vllm-router has no setting that closes its `/workers` routes, and it passes any unknown path on to a server.
"""

import os
import shutil
import sys
from pathlib import Path

from vllm_ascend_k3.deploy.network import LOOPBACK
from vllm_ascend_k3.errors import CommandError

CONFIG_FILE = "k3-nginx.conf"
COMMAND = ("nginx", "-p", ".", "-c", CONFIG_FILE)
# What a bearer token may hold, none of which means anything to nginx between quotes.
KEY_PATTERN = r"[A-Za-z0-9._~+/=-]{1,1024}"
KEY_RULE = "an API key is one text of up to 1,024 letters, digits and characters of ._~+/=-"
REPLY_TIMEOUT_S = 72 * 3600  # A million tokens, at five a second.
MAX_BODY = "512m"
# Until three health checks have failed, the router would choose the same server again.
RETRY_AFTER_S = 5
MAX_RETRIES = 5  # Each takes two of the ten internal redirects that nginx allows.

INFERENCE = ("/v1/models", "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages")
HEALTH = ("/health", "/liveness", "/readiness")


def config(address: str, port: int, router_port: int, api_key: str | None, retries: int = 0) -> str:
    """Replies stream, and no prompt reaches the disk. For `retries`, a request is kept in memory."""
    check = sign = ""
    if api_key:
        check = f'if ($http_authorization != "Bearer {api_key}") {{ return 401; }} '
        sign = f'proxy_set_header Authorization "Bearer {api_key}"; '  # Health needs no key of the client.
    # With a path in proxy_pass, the router gets the one that was matched, however the client spelt it.
    locations = "".join(
        f"        location = {path} {{ {first}proxy_pass http://router{path}; }}\n"
        for paths, first in ((INFERENCE, check + _on_failure(1, retries)), (HEALTH, sign))
        for path in paths
    )
    locations += _retry_locations(retries)
    buffering = f"client_body_buffer_size {MAX_BODY}" if retries else "proxy_request_buffering off"
    # nginx makes these folders even if it never uses them, by default where only root may.
    folders = "".join(
        f"    {name}_temp_path k3-nginx.tmp;\n"
        for name in ("client_body", "proxy", "fastcgi", "scgi", "uwsgi")
    )
    return f"""\
daemon off;
pid k3-nginx.pid;
error_log stderr;
worker_processes 4;
worker_rlimit_nofile 16384;
events {{ worker_connections 16384; }}
http {{
    access_log off;
{folders}\
    client_max_body_size {MAX_BODY};
    proxy_http_version 1.1;
    proxy_buffering off;
    {buffering};
    proxy_read_timeout {REPLY_TIMEOUT_S}s;
    upstream router {{ server {LOOPBACK}:{router_port}; }}
    server {{
        listen {address}:{port};
{locations}\
        location / {{ return 404; }}
    }}
}}"""


def _on_failure(attempt: int, retries: int) -> str:
    """The router answers 500 if a server has failed, and 503 if none is left. No reply has begun by then."""
    if attempt > retries:
        return ""
    return f"proxy_intercept_errors on; recursive_error_pages on; error_page 500 503 = @pause{attempt}; "


def _retry_locations(retries: int) -> str:
    """nginx can pause only before it answers 401. So a check that always fails leads to the next attempt."""
    lines = ["location = /k3-pause { internal; return 401; }"] * bool(retries)
    for attempt in range(1, retries + 1):
        lines += [
            f"location @pause{attempt} {{ auth_request /k3-pause; auth_delay {RETRY_AFTER_S}s; "
            f"recursive_error_pages on; error_page 401 = @retry{attempt}; }}",
            f"location @retry{attempt} {{ {_on_failure(attempt + 1, retries)}"
            "proxy_pass http://router$uri$is_args$args; }",
        ]
    return "".join(f"        {line}\n" for line in lines)


def local_command(folder: Path) -> list[str]:
    """For a config in `folder`. One process that keeps its user, since a user namespace has no other."""
    settings = "master_process off;" + " user root;" * (os.geteuid() == 0)
    return [program(), "-p", str(folder), "-c", CONFIG_FILE, "-g", settings]


def program() -> str:
    folders = [str(Path(sys.executable).parent), *os.get_exec_path(), "/usr/sbin"]
    if found := shutil.which("nginx", path=os.pathsep.join(folders)):
        return found
    raise CommandError(
        "nginx cannot be found, and clients reach the router only through it: install it with your "
        "package manager; in a checkout, `make nginx` gets it"
    )
