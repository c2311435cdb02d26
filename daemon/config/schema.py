"""The keys of `config.toml`."""

import re
from itertools import pairwise
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue

from ...protocol.commands import ModelKind
from ...protocol.generation import Effort
from ...protocol.split import SplitMode
from .units import parse_duration, parse_size

ReasoningFormat = Literal["parsed", "raw", "hidden"]
NODE_PORT = 8081


def _origin(text: str) -> str:
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/\s]+", origin):
        raise ValueError(f'expected an origin such as "https://chat.example.com", not {text!r}')
    return origin


def _host(text: str) -> str:
    if not re.fullmatch(r"[\w.*-]+", text):
        raise ValueError(f'expected a name with no scheme or port, such as "studio.local", not {text!r}')
    return text.lower()


def _image_host(text: str) -> str:
    found = re.fullmatch(r"([a-z0-9_.-]+|\[[0-9a-f:]+\])(?::([0-9]{1,5}))?", text.lower())
    if not found or int(found[2] or 0) > 65535:
        raise ValueError(f'expected a host such as "images.example.com" or "nas.local:8000", not {text!r}')
    return found[0]


def _key(text: str) -> str:
    if not re.fullmatch(r"[!-~]+", text):
        raise ValueError("a key is one or more ASCII characters, with no spaces")
    return text


def _node_key(text: str) -> str:
    repeats = (text + text).find(text, 1) < len(text)
    # Runs such as "abcd" and repeated words have few distinct differences between neighbouring characters.
    steps = [ord(second) - ord(first) for first, second in pairwise(text)]
    if len(_key(text)) < 32 or len(set(text)) < 10 or repeats or len(set(pairwise(steps))) < 18:
        raise ValueError("it must be 32 or more random characters. Make one with `openssl rand -hex 32`")
    return text


def _node(text: str) -> str:
    match = re.fullmatch(r"([\w.-]+)(?::(\d{1,5}))?", text.strip().lower(), re.ASCII)
    if not match or not 0 < (port := int(match[2] or NODE_PORT)) < 65536:
        raise ValueError(
            f'expected an IPv4 address or a name, and a port, such as "10.0.0.2:8081", not {text!r}'
        )
    return f"{match[1]}:{port}"


def _distinct(nodes: list[str]) -> list[str]:
    if len(set(nodes)) < len(nodes):
        raise ValueError("it names a node twice")
    return nodes


def _printable(text: str) -> str:
    if re.search(r"[\x00-\x1f]", text):
        raise ValueError(
            f"{text!r} holds a control character. Write a backslash as \\\\, or use single quotes"
        )
    return text


Size = Annotated[int, BeforeValidator(parse_size)]
Duration = Annotated[float, Field(allow_inf_nan=True), BeforeValidator(parse_duration)]
Text = Annotated[str, Field(min_length=1), AfterValidator(_printable)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Positive = Annotated[int, Field(ge=1, lt=2**31)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=1024)]],
    Field(max_length=64),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class ModelSettings(_Table):
    """`[defaults]`, and most of a `[models.NAME]` table."""

    # Defaults for a request. Names that differ only in these share a worker.
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_k: Count | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    system: str | None = None
    stop: Stops = []
    max_tokens: Positive | None = None
    thinking: bool | None = None
    reasoning_effort: Effort | None = None
    thinking_budget: Count | None = None
    thinking_steering: bool | None = None
    thinking_wrap_up: Annotated[str, Field(max_length=2000)] | None = None
    reasoning_format: ReasoningFormat = "parsed"
    chat_template_kwargs: dict[str, JsonValue] = {}
    context: Annotated[int, Field(ge=2, lt=2**31)] | None = None
    speculation: bool = True
    read_ahead: bool = True
    adapter: Text | None = None  # a folder

    # How long the model stays.
    pinned: bool = False
    idle_timeout: Duration = 15 * 60

    # How the worker is built.
    memory_share: Size | None = None
    max_batch: Positive = 64
    draft_model: Text | None = None
    mtp_path: Text | None = None
    find_drafters: bool = True
    prefix_cache: bool = True
    disk_cache: bool = True
    kv_bits: Literal[4, 8] | None = None
    dtype: Literal["auto", "float16"] = "auto"
    wire_memory: bool = True
    trust_remote_code: bool = False
    chat_template: Text | None = None  # a file
    nodes: Annotated[list[Annotated[str, AfterValidator(_node)]], AfterValidator(_distinct)] = []
    split: SplitMode | None = None
    rdma: bool = True

    def stated(self) -> dict[str, Any]:
        """The settings that were written down, to lay over those of a wider scope."""
        return {key: getattr(self, key) for key in self.model_fields_set & ModelSettings.model_fields.keys()}


class ModelTable(ModelSettings):
    model: Text | None = None  # a folder or another name; None: the table's own name says which
    aliases: list[Text] = []
    kind: ModelKind | None = None


class Config(_Table):
    host: Text = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8080
    api_keys: list[Annotated[str, AfterValidator(_key)]] = Field(default=[], repr=False)
    allow_no_key: bool = False
    allowed_origins: list[Annotated[str, AfterValidator(_origin)]] = []
    allowed_hosts: list[Annotated[str, AfterValidator(_host)]] = []
    manage_models: Literal["local", "anyone", "nobody"] = "local"
    image_hosts: list[Annotated[str, AfterValidator(_image_host)]] = []
    max_body: Size = 32_000_000
    max_upload: Size = 2_500_000_000  # two hours of 24-bit stereo wav at 48 kHz take 2.1 GB
    max_queue: Count = 256

    memory_budget: Size | None = None
    disk_cache_size: Size = 20_000_000_000
    pause_after: Annotated[Duration, Field(ge=1)] = 30
    hang_timeout: Annotated[Duration, Field(ge=1)] = 30
    drain_timeout: Duration = 10
    node_key: Annotated[str, AfterValidator(_node_key)] | None = Field(default=None, repr=False)
    node_timeout: Duration = 60

    discover: bool = True
    model_folders: list[Text] = []
    fallback: Text | None = None
    defaults: ModelSettings = ModelSettings()
    models: dict[Text, ModelTable] = {}

    @property
    def alias_owners(self) -> dict[str, str]:
        return {alias: name for name, table in self.models.items() for alias in table.aliases}
