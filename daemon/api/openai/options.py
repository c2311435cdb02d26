"""The request fields that chat and text completions share."""

from typing import Annotated, Any, ClassVar, Literal, Self

from msgspec.structs import replace
from pydantic import Field, model_validator

from ....protocol.errors import RequestError
from ....protocol.generation import Constraint, Generation, Prompt
from ..body import Body, Items
from ..content import TextPart
from ..fields import (
    ANY_JSON_OBJECT,
    FOREIGN_FIELDS,
    MAX_CHOICES,
    GenerationFields,
    ReplyLimit,
    SamplingFields,
    schema_constraint,
)
from ..wire import encode


class JsonSchema(Body):
    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema_: dict[str, Any] | None = Field(
        default=None, alias="schema", description="As llama.cpp and Responses put it"
    )

    def constraint(self) -> Constraint | None:
        if self.type == "text":
            return None
        schema = self.json_schema.schema_ if self.json_schema else self.schema_
        if schema is not None:
            return schema_constraint(schema)
        if self.type == "json_schema":
            raise RequestError("a format of type `json_schema` needs a `schema`")
        return ANY_JSON_OBJECT


class StructuredOutputs(Body):
    """vLLM's field. Exactly one key is given."""

    unsupported: ClassVar = {
        "structural_tag": (),
        "whitespace_pattern": (),
        "disable_any_whitespace": (False,),
    }

    json_: dict[str, Any] | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[Items[str], Field(min_length=1)] | None = None
    grammar: str | None = Field(default=None, description="In Lark's syntax")

    @model_validator(mode="after")
    def _exactly_one(self) -> Self:
        given = (self.json_, self.json_object or None, self.regex, self.choice, self.grammar)
        if sum(value is not None for value in given) != 1:
            raise ValueError("give exactly one of `json`, `json_object`, `regex`, `choice` and `grammar`")
        return self

    def constraint(self) -> Constraint:
        if isinstance(self.json_, str):
            return Constraint("json_schema", self.json_)
        if self.json_ is not None:
            return schema_constraint(self.json_)
        if self.regex is not None:
            return Constraint("regex", self.regex)
        if self.choice is not None:
            return Constraint("choice", encode(self.choice).decode())
        if self.grammar is not None:
            return Constraint("lark", self.grammar)
        return ANY_JSON_OBJECT


class PredictionParam(Body):
    type: Literal["content"] = "content"
    content: str | Items[TextPart]

    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class StreamOptions(Body):
    include_usage: bool = False


class CompletionOptions(GenerationFields, SamplingFields):
    unsupported: ClassVar = FOREIGN_FIELDS | {
        "allowed_token_ids": (),
        "bad_words": ([],),
        "grammar": ("",),
        "guided_choice": (),
        "guided_grammar": (),
        "guided_json": (),
        "guided_regex": (),
        "include_stop_str_in_output": (False,),
        "json_schema": (),
        "prompt_logprobs": (),
        "stop_token_ids": ([],),
        "truncate_prompt_tokens": (),
        "use_beam_search": (False,),
    }

    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    max_completion_tokens: ReplyLimit | None = None
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    prediction: PredictionParam | None = None

    def _generation(self, prompt: Prompt, **others: Any) -> Generation:
        generation = self.generation_for(
            prompt,
            constraint=self._constraint(),
            choices=self.n,
            prediction=self.prediction.text() if self.prediction else None,
            speculate=self.speculation,
            **others,
        )
        return replace(generation, max_tokens=self.max_completion_tokens or self.max_tokens)

    def _constraint(self) -> Constraint | None:
        from_format = self.response_format.constraint() if self.response_format else None
        if self.structured_outputs is None:
            return from_format
        if from_format:
            raise RequestError("give `response_format` or `structured_outputs`, not both")
        return self.structured_outputs.constraint()
