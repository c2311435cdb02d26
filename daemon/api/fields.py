"""Request fields that mean the same in every dialect, with their limits."""

import secrets
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, AliasChoices, AliasPath, BeforeValidator, Field

from ...protocol.commands import ModelKind
from ...protocol.generation import Constraint, Effort, Generation, Prompt, Sampling, Thinking
from .body import Body, Items
from .wire import encode

MAX_MESSAGES = 10_000
MAX_TOOLS = 1_024
MAX_CHOICES = 128
MAX_STOPS = 64
MAX_STOP_LENGTH = 1_024
MAX_TOP_LOGPROBS = 20
MAX_INPUTS = 2_048
MAX_COUNT = 2**31 - 1


def _packable(value: Any) -> Any:
    """MessagePack holds 64-bit integers. Larger ones, in schemas' bounds, go as floats, as in JavaScript."""
    if isinstance(value, dict):
        return {key: _packable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_packable(item) for item in value]
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        return float(value)
    return value


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):  # pydantic would read it as 0 or 1
        raise ValueError("Input should be a number, not a boolean")
    return value


NUMBER = BeforeValidator(_not_boolean)

JsonObject = Annotated[dict[str, Any], AfterValidator(_packable)]
ModelName = Annotated[str, Field(min_length=1, max_length=1_024)]
ToolName = Annotated[str, Field(min_length=1, max_length=256)]
TokenId = Annotated[int, Field(ge=0, le=MAX_COUNT)]
Tokens = Annotated[Items[TokenId], Field(min_length=1)]
Count = Annotated[int, Field(ge=0, le=MAX_COUNT), NUMBER]
CountOrAll = Annotated[int, Field(ge=-1, le=MAX_COUNT), NUMBER]
TokenLimit = Annotated[int, Field(ge=1, le=MAX_COUNT), NUMBER]
ReplyLimit = Annotated[
    TokenLimit | Literal[-1],
    AfterValidator(lambda limit: MAX_COUNT if limit == -1 else limit),
    Field(description="-1: no limit"),
]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS), NUMBER]
Probability = Annotated[float, Field(ge=0, le=1), NUMBER]
Penalty = Annotated[float, Field(ge=-2, le=2), NUMBER]
Seed = Annotated[int, Field(ge=-(2**63), le=2**64 - 1, description="-1: a random one"), NUMBER]
StopString = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Stops = StopString | Annotated[Items[StopString], Field(max_length=MAX_STOPS)]
EffortOrNone = Effort | Literal["none"]

REPLY_LIMIT_NAMES = ("max_tokens", "n_predict", "max_new_tokens")

# Samplers and adapters of other servers, with the values that switch them off.
FOREIGN_FIELDS: dict[str, tuple[Any, ...]] = {
    "adapters": (),  # mlx-lm's is a path, and a request never names one
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "frequency_context_size": (),
    "lora": ([],),
    "mirostat": (0,),
    "presence_context_size": (),
    "tfs_z": (1,),
    "top_a": (0,),
    "top_n_sigma": (-1, 0),
    "typical_p": (1,),
    "xtc_probability": (0,),
}
# Fields of chat completions, here or on other servers, that callers carry over to the other dialects.
CHAT_ONLY_FIELDS: dict[str, tuple[Any, ...]] = FOREIGN_FIELDS | {
    "n": (1,),
    "response_format": ({"type": "text"},),
    "structured_outputs": (),
}


class SamplingFields(Body):
    """How tokens are chosen, and where the reply ends. Ollama has these in `options`."""

    max_tokens: ReplyLimit | None = Field(default=None, validation_alias=AliasChoices(*REPLY_LIMIT_NAMES))
    stop: Stops = []
    temperature: Annotated[float, Field(ge=0, le=100), NUMBER] | None = None
    top_k: CountOrAll | None = Field(default=None, description="0 or -1: every token")
    top_p: Probability | None = None
    min_p: Probability | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100), NUMBER] | None = Field(
        default=None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    repeat_last_n: CountOrAll | None = Field(
        default=None,
        validation_alias=AliasChoices("repeat_last_n", "repetition_context_size"),
        description="How many of the last tokens the repetition penalty counts. -1: all. 0: no penalties",
    )
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: Seed | None = None
    min_tokens: Count = 0
    ignore_eos: bool = False

    def generation_for(self, prompt: Prompt, **others: Any) -> Generation:
        """`others` are the fields of `Generation` that each dialect spells in its own way."""
        stops = tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))
        return Generation(prompt, self._sampling(), max_tokens=self.max_tokens, stop=stops, **others)

    def _sampling(self) -> Sampling:
        penalized = self.repeat_last_n != 0
        return Sampling(
            temperature=self.temperature,
            top_k=0 if self.top_k == -1 else self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty if penalized else 1.0,
            repetition_window=self.repeat_last_n if self.repeat_last_n not in (-1, 0) else None,
            presence_penalty=self.presence_penalty if penalized else 0.0,
            frequency_penalty=self.frequency_penalty if penalized else 0.0,
            logit_bias=self.logit_bias,
            seed=secrets.randbits(62) if self.seed == -1 else self.seed and self.seed % 2**63,
            min_tokens=self.min_tokens,
            ignore_eos=self.ignore_eos,
        )


class ThinkingFields(Body):
    """What every chat dialect takes beside its own way to ask for thinking."""

    chat_template_kwargs: JsonObject = {}
    enable_thinking: bool | None = Field(
        default=None,
        validation_alias=AliasChoices(
            "enable_thinking", AliasPath("chat_template_kwargs", "enable_thinking")
        ),
    )
    thinking_token_budget: CountOrAll | None = Field(
        default=None,
        description="-1: no budget",
        validation_alias=AliasChoices(
            "thinking_token_budget",
            "thinking_budget",
            "thinking_budget_tokens",
            "reasoning_budget_tokens",
            "reasoning_max_tokens",
            AliasPath("reasoning", "max_tokens"),
            AliasPath("thinking", "budget_tokens"),
            AliasPath("custom_params", "thinking_budget"),
            AliasPath("chat_template_kwargs", "thinking_budget"),
        ),
    )
    thinking_steering: bool | None = Field(default=None, description="End a thought at a sentence boundary")
    thinking_wrap_up: str | None = Field(
        default=None, max_length=2_000, description="Said before a forced close"
    )

    def _thinking(self, *switches: bool | None, effort: EffortOrNone | None = None) -> Thinking:
        """The first switch that is set decides. With none, an effort turns thinking on, or off if `none`."""
        switches = (self.enable_thinking, *switches, None if effort is None else effort != "none")
        return Thinking(
            enabled=next((switch for switch in switches if switch is not None), None),
            effort=None if effort == "none" else effort,
            budget=None if self.thinking_token_budget == -1 else self.thinking_token_budget,
            steering=self.thinking_steering,
            wrap_up=self.thinking_wrap_up,
        )


class ModelFields(Body):
    """A request for one kind of model. Its route fills in a `model` that is left out."""

    kind: ClassVar[ModelKind | None] = None

    model: str = Field(
        default="", max_length=1_024, description="If absent: the fallback, or the only model of its kind"
    )


class GenerationFields(ModelFields):
    kind: ClassVar = "generate"

    stream: bool = False
    speculation: bool | None = Field(default=None, description="false: use no drafts. The reply is the same")


def schema_constraint(schema: dict[str, Any]) -> Constraint:
    return Constraint("json_schema", encode(schema).decode())


ANY_JSON_OBJECT = schema_constraint({"type": "object"})
