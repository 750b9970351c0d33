"""What `compare` keeps of a server, and its file."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from vllm_ascend_k3.errors import CommandError

FORMAT = "vllm-ascend-k3 compare"
# A change to the requests that `recording` sends is a new version too.
VERSION = 1
# A record of the longest prefix takes less than a quarter of this.
MAX_BYTES = 64 << 20
TOP_TOKENS = 10

Part = Literal["prefill", "decode", "batch", "prefix"]
# The likeliest tokens at one position, and their log probabilities.
TopLogprobs = Annotated[
    dict[int, Annotated[float, Field(allow_inf_nan=False, ge=-1e6, le=1e6)]],
    Field(min_length=TOP_TOKENS, max_length=TOP_TOKENS),
]


class Completion(BaseModel):
    tokens: list[int]  # The prompt, then the output.
    prompt_length: int = Field(ge=1)
    cached_tokens: int | None = None  # None if the server does not say.
    logprobs: dict[int, TopLogprobs]  # By position in `tokens`: the prediction of that token.

    @model_validator(mode="after")
    def _check_positions(self) -> Self:
        output = range(self.prompt_length, len(self.tokens))
        if not (output and set(output) <= self.logprobs.keys() <= set(range(1, len(self.tokens)))):
            raise ValueError("the positions of its log probabilities do not fit its tokens")
        return self


class Request(Completion):
    part: Part
    name: str
    # The same server's answer with this one's output as a prompt. The two differ by its own rounding.
    as_prompt: Completion | None = None


class Record(BaseModel):
    format: str = FORMAT
    version: int = VERSION
    url: str
    model: str
    recorded_at: str
    prefix_tokens: int = Field(ge=0)
    requests: list[Request]  # In the order in which they were sent.

    def by_name(self) -> dict[str, Request]:
        return {request.name: request for request in self.requests}


class _Header(BaseModel):
    format: Any = None
    version: Any = None


def load(path: Path) -> Record:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise CommandError(f"{path} is over {MAX_BYTES >> 20} MiB, so it is not a record")
        text = data.decode("utf-8-sig")
        header = _Header.model_validate_json(text)
        if header.format != FORMAT:
            raise CommandError(f"{path} is not a record of `{FORMAT} --save`")
        if header.version != VERSION:
            raise CommandError(f"{path} is a record of version {header.version!r}, and this reads {VERSION}")
        return Record.model_validate_json(text)
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise CommandError(f"{path} is not UTF-8 text, as a record is") from error
    except ValidationError as error:
        raise CommandError(f"{path} is damaged, or not a record: {first_problem(error)}") from error


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    return ": ".join(filter(None, ("/".join(map(str, problem["loc"])), problem["msg"])))
