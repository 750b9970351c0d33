"""A container's command: a script that reads the key, writes the files and waits, and then the process.

It is an argument of the image's entry point, which sets up CANN. Every user of a node can read it, so it
holds neither the key nor a preset's variables.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from shlex import join, quote
from typing import TypeVar

from vllm_ascend_k3.deploy.proxy import KEY_PATTERN, KEY_RULE
from vllm_ascend_k3.deploy.server import KEY_VARIABLE
from vllm_ascend_k3.recipes.containers.container import Container, Endpoint

KEY_SECRET = "api-key"
KEY_FILE = f"/run/secrets/{KEY_SECRET}"
KEY_FILE_MODE = 0o400

# To vLLM an empty key is none, and a quote in one would become part of nginx's settings.
_READ_KEY = f"""\
{KEY_VARIABLE}=$(< {KEY_FILE})
if ! (LC_ALL=C; [[ ${KEY_VARIABLE} =~ ^{KEY_PATTERN}$ ]]); then
  echo {quote(f"{KEY_FILE}: {KEY_RULE}")} >&2
  exit 1
fi
export {KEY_VARIABLE}"""

Item = TypeVar("Item")


@dataclass(frozen=True)
class Startup:
    command: list[str]
    environment: dict[str, str]


def startup(containers: Sequence[Container], api_key: str | None) -> Startup:
    """One for all of them, since LeaderWorkerSet gives all workers the same. Its node tells each apart."""
    first = containers[0]
    variables, own_variables = _shared([_variables(x) for x in containers])
    options, own_options = _shared([_options(x.process.command) for x in containers])
    files, own_files = _shared([list(x.process.files.items()) for x in containers])

    lines = [_READ_KEY] * first.has_key + [_write(*file, api_key) for file in files]
    if len(containers) > 1:
        own = zip(own_variables, own_options, own_files, strict=True)
        lines += _on_its_node(containers, [list(_own_lines(*each, api_key)) for each in own])
    lines += _waiting(first.waits_for)

    command = [word for option in options for word in option]
    if lines:
        command = ["bash", "-ec", "\n".join([*lines, 'exec "$@"\n']), "start", *command]
    return Startup(command, dict(variables))


def health_check(containers: Sequence[Container]) -> list[str]:
    """A command that succeeds if the one that runs on this node is healthy."""
    checks = [[_asks(x.health)] for x in containers if x.health]
    return ["bash", "-c", "\n".join(_on_its_node(containers, checks) if len(checks) > 1 else checks[0])]


def _asks(endpoint: Endpoint) -> str:
    if endpoint.path is None:
        return f": < /dev/tcp/{endpoint.host}/{endpoint.port}"
    return f"curl -fsS --noproxy {endpoint.host} http://{endpoint.host}:{endpoint.port}{endpoint.path}"


def _on_its_node(containers: Sequence[Container], scripts: list[list[str]]) -> Iterator[str]:
    addresses = [x.process.address for x in containers]
    yield 'case " $(hostname -I) " in'
    for address, lines in zip(addresses, scripts, strict=True):
        yield f"  *' {address} '*)"
        yield "\n".join(f"    {line}" for line in lines) + ";;"
    yield f"  *) echo 'This node has none of the addresses {', '.join(addresses)}' >&2; exit 1;;"
    yield "esac"


def _variables(container: Container) -> list[tuple[str, str]]:
    return [item for item in container.process.environment.items() if item[0] != KEY_VARIABLE]


def _options(command: list[str]) -> list[list[str]]:
    """The program with its arguments, and then each flag with its values."""
    options: list[list[str]] = [[]]
    for word in command:
        if word.startswith("--"):
            options.append([])
        options[-1].append(word)
    return options


def _shared(lists: list[list[Item]]) -> tuple[list[Item], list[list[Item]]]:
    """What all of them hold, and the rest of each."""
    common = [item for item in lists[0] if all(item in other for other in lists)]
    return common, [[item for item in each if item not in common] for each in lists]


def _write(name: str, text: str, api_key: str | None) -> str:
    # The shell has printf built in, so no process shows the key.
    pieces = text.split(f'"Bearer {api_key}"') if api_key else [text]
    word = f"""'"Bearer '"${KEY_VARIABLE}"'"'""".join(map(quote, pieces))
    return f"(umask 077; printf '%s\\n' {word} > {name})"


def _own_lines(
    variables: list[tuple[str, str]], options: list[list[str]], files: list[tuple[str, str]], key: str | None
) -> Iterator[str]:
    yield from (f"export {name}={quote(value)}" for name, value in variables)
    yield from (_write(*file, key) for file in files)
    yield f'set -- "$@" {join(word for option in options for word in option)}'


def _waiting(endpoints: Sequence[Endpoint]) -> Iterator[str]:
    """Compose cannot wait for another node, and Kubernetes not for another pod."""
    if endpoints:
        yield "trap 'exit 143' TERM"  # A container's first process ignores the signals that it does not trap.
    for endpoint in endpoints:
        yield f"echo 'Waiting for {endpoint.host}:{endpoint.port}' >&2"
        yield f"until ({_asks(endpoint)}) 2> /dev/null; do sleep 1; done"
