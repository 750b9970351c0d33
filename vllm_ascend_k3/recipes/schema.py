"""The fields of a preset."""

import json
import re
from collections.abc import Collection
from difflib import get_close_matches
from ipaddress import IPv4Address
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue

from vllm_ascend_k3 import envs
from vllm_ascend_k3.deploy.arguments import Kind, Policy
from vllm_ascend_k3.deploy.proxy import MAX_RETRIES
from vllm_ascend_k3.deploy.server import KEY_VARIABLE
from vllm_ascend_k3.errors import CommandError

VERSION = 2
GIB = 1 << 30
MAX_PORT = 65535
# With the token before them, the 16 queries of a request that CANN's attention takes in a decode step.
MAX_DRAFT_TOKENS = 15
# The max_model_len that leaves it to vLLM to find the longest that fits.
AUTO = -1
PARTITION_VARIABLE = "VLLM_PP_LAYER_PARTITION"


class RecipeError(CommandError):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field, self.problem = field, problem


def unknown(name: str, known: Collection[str], what: str) -> str:
    if near := get_close_matches(name.lower(), known, 1):
        return f"{name} is no {what}; did you mean {near[0]}?"
    listed = f"; there are {', '.join(known)}" if 0 < len(known) < 20 else ""
    return f"{name} is no {what}{listed}"


class Chip(NamedTuple):
    npus: int  # in a node
    memory: int  # of an NPU


# `host` is the CPU platform, which rehearsals run on.
CHIPS = {"a3": Chip(16, 64 * GIB), "a5": Chip(8, 96 * GIB), "host": Chip(16, 16 * GIB)}

Count = Annotated[int, Field(ge=1, le=1024)]
Size = Annotated[int, Field(ge=1, le=1 << 50)]
Line = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]+$", max_length=4096)]
# `vllm serve` would take a leading dash for a flag.
Folder = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f-][^\x00-\x1f\x7f]*$", max_length=4096)]
Variable = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
Value = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]*$", max_length=4096)]
Environment = dict[Variable, Annotated[Value, BeforeValidator(lambda x: str(x) if type(x) is int else x)]]


def _number(value: Any) -> Any:
    """A command line has only text, so to vLLM "16" and 16 are the same."""
    if isinstance(value, str) and re.fullmatch(r"-?\d{1,30}(\.\d+)?", value):
        return float(value) if "." in value else int(value)
    return value


def number_with_unit(value: Any) -> Any:
    """As vLLM reads it: 32k is 32,000, and 32K is 32,768."""
    if isinstance(value, str):
        if match := re.fullmatch(r"(\d{1,30}(?:\.\d+)?)([kmgt])", value):
            return int(float(match[1]) * 1000 ** " kmgt".index(match[2]))
        if match := re.fullmatch(r"(\d{1,30})([KMGT])", value):
            return int(match[1]) * 1024 ** " KMGT".index(match[2])
    return _number(value)


def _length(value: Any) -> Any:
    value = AUTO if isinstance(value, str) and value.lower() == "auto" else number_with_unit(value)
    if value == 0:
        raise ValueError("it should be at least 1, or auto")
    return value


def _partition(value: Any) -> Any:
    """Also as vLLM's variable has it."""
    return [_number(part.strip()) for part in value.split(",")] if isinstance(value, str) else value


def json_object(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError("it must hold fields, or be their JSON") from None


_JsonObject = Annotated[dict[str, JsonValue], BeforeValidator(json_object)]
_AS_NUMBER = BeforeValidator(_number)
_AS_DTYPE = BeforeValidator(lambda name: "float32" if name == "float" else name)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class Options(Section):
    """The flags of `vllm serve`. These are the ones that `fit` reads; a default here is vLLM's."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, JsonValue] = Field(init=False)

    max_model_len: Annotated[int, Field(ge=AUTO, le=1 << 50), BeforeValidator(_length)] | None = None
    max_num_seqs: Annotated[Size, _AS_NUMBER] | None = None
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1), _AS_NUMBER] | None = None
    kv_cache_memory_bytes: Annotated[Size, BeforeValidator(number_with_unit)] | None = None
    block_size: Annotated[Size, _AS_NUMBER] | None = None
    enable_prefix_caching: bool = True
    decode_context_parallel_size: Annotated[Count, _AS_NUMBER] = 1
    dtype: Annotated[Literal["auto", "bfloat16", "float16", "half", "float32"], _AS_DTYPE] = "auto"
    kv_cache_dtype: Literal["auto", "bfloat16", "float16", "fp8", "int8"] = "auto"
    mamba_ssm_cache_dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    language_model_only: bool = False
    additional_config: _JsonObject = {}
    hf_overrides: _JsonObject = {}

    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)


class Model(Section):
    path: Folder
    format: Literal["w4a8", "w4a8-mxfp", "w8a8", "mxfp4", "w4a16", "fp8", "bf16"]
    quarot: bool = False
    # As `checkpoint shrink` left it. By default, all.
    layers: Count | None = None
    experts: Count | None = None


class Draft(Section):
    kind: Literal["gqa", "mla", "mla-block5", "mtp", "ngram"]
    tokens: Count
    path: Folder | None = None
    replay: bool = False
    options: dict[str, JsonValue] = {}  # Further entries of --speculative-config.

    @property
    def is_dspark(self) -> bool:
        return self.kind not in ("mtp", "ngram")


class Connector(Section):
    name: Literal["K3MooncakeConnector", "MooncakeConnectorV2"] = "K3MooncakeConnector"
    transfer_timeout: Size | None = None
    kv_lease_duration: Annotated[int, Field(ge=6)] | None = None
    model_id: Annotated[Line, Field(max_length=200)] | None = None
    peers: list[Annotated[str, Field(pattern=r"^[\w.:/-]+$", max_length=255)]] | None = (
        None  # Beside the preset's own.
    )
    flash_mla: bool | None = None  # By default, where both sides would choose it.


class Store(Section):
    gib_per_npu: Count  # Of the node's memory, which each rank that uses the store gives to it.
    backend: Literal["mooncake", "memcache"] = "mooncake"


class Router(Section):
    policy: Policy = "cache_aware"  # Among the servers that prefill.
    # A decode server gets the cache by transfer, so an even load is worth more there than a hit.
    decode_policy: Policy = "round_robin"
    retries: Annotated[int, Field(ge=0, le=MAX_RETRIES)] = 1


class Role(Section):
    """`count` servers, each of `dp` engines. An engine has `pp` stages, each on `tp` NPUs."""

    count: Count = 1
    dp: Count = 1
    tp: Count = 1
    pp: Count = 1
    pp_layer_partition: Annotated[list[Count], BeforeValidator(_partition)] | None = None
    dcp: Count = 1  # Of a stage's NPUs, those that split the MLA cache.
    expert_parallel: bool = True
    external_lb: bool = False  # Each engine has an API of its own, and the router chooses among them.
    draft_options: dict[str, JsonValue] = {}
    environment: Environment = {}
    options: Options = Options()

    @property
    def npus(self) -> int:
        return self.dp * self.pp * self.tp

    @property
    def expert_npus(self) -> int:
        """Those that share a layer's experts."""
        return self.dp * self.tp

    @property
    def apis(self) -> int:
        return self.count * (self.dp if self.external_lb else 1)

    @property
    def has_fine_grained_kda(self) -> bool:
        """Whether vllm-ascend splits KDA's projections over a group of their own."""
        sizes = self.options.additional_config.get("finegrained_tp_config")
        names = ("qkv_iproj_tensor_parallel_size", "gproj_tensor_parallel_size")
        return isinstance(sizes, dict) and any(sizes.get(name, 1) not in (0, 1) for name in names)

    @property
    def may_exceed_positions(self) -> bool:
        """Whether vLLM takes a max_model_len beyond the max_position_embeddings of config.json."""
        return self.environment.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "").lower() in ("1", "true")

    @property
    def api_key(self) -> Any:
        """As in vLLM, the option outranks the variable, and may be a list."""
        key = self.options.given().get("api_key", self.environment.get(KEY_VARIABLE))
        return key[0] if isinstance(key, list) and len(key) == 1 else key


class Cluster(Section):
    addresses: list[Annotated[IPv4Address, Field(strict=False), BeforeValidator(str)]] = []
    interface: Annotated[str, Field(pattern=r"^[\w.:@-]+(,[\w.:@-]+)*$", max_length=255)] = "eth0"
    port: Annotated[int, Field(ge=1, le=MAX_PORT)] = 8000
    npus_per_node: Count | None = None
    # For activations, graphs, HCCL's buffers and repacked weights. Only a device can measure it.
    reserve_gib: Annotated[float, Field(ge=0, le=1024)] = 8


class Recipe(Section):
    """A preset at one operating point. Once loaded, each role has the shared environment and options too."""

    summary: Line = "A deployment of Kimi K3"
    chip: Literal["a3", "a5", "host"]
    model: Model
    draft: Draft | None = None
    roles: Annotated[dict[Kind, Role], Field(min_length=1)]
    connector: Connector = Connector()
    store: Store | None = None
    router: Router = Router()
    cluster: Cluster = Cluster()
    environment: Environment = {}
    options: Options = Options()

    _reserve_version: int = VERSION  # Of the file that sets cluster.reserve_gib.

    def with_reserve_of_version(self, version: int) -> "Recipe":
        recipe = self.model_copy()
        recipe._reserve_version = version
        return recipe

    @property
    def reserve_has_gate(self) -> bool:
        """In version 1 the reserve stood for KDA's folded gate too, and its users have tuned it so."""
        return self._reserve_version == 1

    @property
    def npus_per_node(self) -> int:
        return self.cluster.npus_per_node or CHIPS[self.chip].npus

    @property
    def uses_mooncake(self) -> bool:
        return "decode" in self.roles or self.store is not None

    @property
    def has_router(self) -> bool:
        return sum(role.apis for role in self.roles.values()) > 1

    @property
    def api_key(self) -> str | None:
        """Once loaded, all roles have the same."""
        key: str | None = next(iter(self.roles.values())).api_key
        return key

    def is_off(self, kind: Kind) -> bool:
        """Whether this role has the plugin turned off, and is vllm-ascend's alone."""
        setting = self.roles[kind].environment.get(envs.LAYERS, "")
        return self.chip != "host" and setting.strip() == "none"

    def replays(self, kind: Kind) -> bool:
        """Neither platform replays under pipeline parallelism."""
        return bool(self.draft and self.draft.replay) and self.roles[kind].pp == 1

    def dcp_field(self, kind: Kind) -> str:
        """Where the role's `dcp` is set. A file of version 1 has vLLM's flag for it."""
        flag = "decode_context_parallel_size"
        return self.field_of(kind, flag) if flag in self.roles[kind].options.given() else f"roles.{kind}.dcp"

    def field_of(self, kind: Kind, option: str) -> str:
        """Where a role's option is set, for messages."""
        shared, own = (getattr(holder.options, option) for holder in (self, self.roles[kind]))
        return f"options.{option}" if shared == own else f"roles.{kind}.options.{option}"
