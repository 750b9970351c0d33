"""Whether a download is whole: the files that a server needs besides the weights, and the recorded sums."""

import ast
from collections.abc import Iterator
from pathlib import Path

from vllm_ascend_k3.checkpoint.errors import CheckpointError
from vllm_ascend_k3.checkpoint.folder import RECORD, Checkpoint, digest, inside
from vllm_ascend_k3.checkpoint.formats import read_json
from vllm_ascend_k3.checkpoint.layout import text_prefix

_TOKENIZER_CONFIG, _PROCESSOR_CONFIG = "tokenizer_config.json", "preprocessor_config.json"
# The released vocabulary is the second.
_VOCABULARIES = ("tokenizer.json", "tiktoken.model", "tokenizer.model")
_LFS_POINTER = b"version https://git-lfs"
_MAX_CODE_BYTES = 1 << 20


def companion_faults(checkpoint: Checkpoint) -> list[str]:
    """A server may get these from elsewhere, as with `--tokenizer`, so only `inspect` asks for them."""
    checks = [_check_vocabulary, _check_tokenizer_code, _check_generation_config]
    if text_prefix(checkpoint.config):
        checks.append(_check_image_processor)
    faults = []
    for check in checks:
        try:
            check(checkpoint.path)
        except CheckpointError as error:
            faults.append(str(error))
    return faults


def _require(path: Path, purpose: str) -> Path:
    if not path.is_file():
        raise CheckpointError(f"{path.name} is missing, which {purpose} needs")
    with path.open("rb") as file:
        start = file.read(len(_LFS_POINTER))
    if start in (b"", _LFS_POINTER):
        raise CheckpointError(f"{path.name} is {'a Git LFS pointer' if start else 'empty'}")
    return path


def _check_vocabulary(folder: Path) -> None:
    found = [_require(folder / name, "the tokenizer") for name in _VOCABULARIES if (folder / name).exists()]
    if not found:
        raise CheckpointError(f"the tokenizer is missing: there is none of {', '.join(_VOCABULARIES)}")
    if found[0].suffix == ".json":
        read_json(found[0])


def _check_tokenizer_code(folder: Path) -> None:
    classes = read_json(_require(folder / _TOKENIZER_CONFIG, "the tokenizer")).get("auto_map")
    classes = classes.get("AutoTokenizer") if isinstance(classes, dict) else classes
    # A name with `--` is in another repository.
    modules = [
        name.rpartition(".")[0]
        for name in (classes if isinstance(classes, list) else [classes])
        if isinstance(name, str) and "--" not in name
    ]
    for module in modules:  # It grows by each file's own imports.
        path = _require(inside(folder, f"{module}.py", f"{_TOKENIZER_CONFIG} names"), "the tokenizer")
        modules += [name for name in _relative_imports(path) if name not in modules]


def _relative_imports(path: Path) -> set[str]:
    if path.stat().st_size > _MAX_CODE_BYTES:
        raise CheckpointError(f"{path.name} is larger than the limit of {_MAX_CODE_BYTES:,} bytes")
    try:
        nodes = ast.walk(ast.parse(path.read_bytes()))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise CheckpointError(f"{path.name} is not Python: {error}") from error
    return {node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.level and node.module}


def _check_generation_config(folder: Path) -> None:
    if (path := folder / "generation_config.json").exists():
        read_json(path)


def _check_image_processor(folder: Path) -> None:
    """vLLM brings the processor's code, and takes only its settings from the folder."""
    read_json(_require(folder / _PROCESSOR_CONFIG, "the image processor"))


def checksum_faults(folder: Path) -> Iterator[str]:
    """Reads every byte. Raises CheckpointError if the folder has no sums."""
    if not (folder / RECORD).exists():
        raise CheckpointError(f"{folder} has no {RECORD}: only `shrink` and `quantize` record checksums")
    files = read_json(folder / RECORD).get("files")
    if not isinstance(files, dict) or not files or not all(isinstance(x, dict) for x in files.values()):
        raise CheckpointError(f"{RECORD} lists no files with their checksums")
    for name, recorded in files.items():
        if not (path := inside(folder, name, f"{RECORD} lists")).is_file():
            yield f"{name} is missing, though {RECORD} lists it"
        elif (size := path.stat().st_size) != recorded.get("bytes"):
            yield f"{name} has {size} bytes, and {RECORD} says {recorded.get('bytes')!r:.40}"
        elif digest(path) != recorded:
            yield f"{name} does not have the SHA-256 that {RECORD} records"
