"""How often a schema holds at temperature 1: `.venv/bin/python benchmarks/schema_validity.py [URL]`.

Start `mlxd serve MODEL` first. The exit status is 1 if a finished reply does not match its schema.
"""

import datetime
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import click
import jsonschema
import openai
from pydantic import BaseModel, Field
from rich.console import Console
from rich.table import Table


class Person(BaseModel):
    name: str = Field(max_length=20)
    age: int = Field(ge=0, le=120)
    mood: Literal["happy", "sad"]


class Step(BaseModel):
    done: bool
    then: "Step | None"


class Meeting(BaseModel):
    day: datetime.date
    host: Person


def closed(**properties: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


TASKS: dict[str, tuple[str, dict[str, Any]]] = {
    "flat": ("Invent a person.", Person.model_json_schema()),
    "recursive": ("Is the first step done? Is there another?", Step.model_json_schema()),
    "$ref and date": ("Plan a meeting.", Meeting.model_json_schema()),
    "free string": ("Name the capital of France.", closed(city={"type": "string"})),
    "enum": ("Is 'I love it' positive or negative?", {"enum": ["positive", "negative"]}),
    "array": ("List three small numbers.", {"type": "array", "items": {"type": "integer"}, "maxItems": 5}),
    "pattern": ("Invent a flight number.", closed(code={"type": "string", "pattern": r"^[A-Z]{2}\d{3}$"})),
    "anyOf": ("How many legs has a cat?", closed(legs={"anyOf": [{"type": "integer"}, {"type": "null"}]})),
    "range": ("Rate pizza from 0 to 1.", closed(score={"type": "number", "minimum": 0, "maximum": 1})),
    "tuple": (
        "Give a letter and say whether it is a vowel.",
        {
            "type": "array",
            "prefixItems": [{"type": "string", "maxLength": 1}, {"type": "boolean"}],
            "items": False,
            "minItems": 2,
        },
    ),
}


def judge(client: openai.OpenAI, model: str, task: str, seed: int, max_tokens: int) -> str:
    question, schema = TASKS[task]
    choice = client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": question + " Answer in JSON."}],
        response_format={"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}},
        temperature=1,
        seed=seed,
        max_tokens=max_tokens,
    ).choices[0]
    if choice.finish_reason == "length":
        return "cut off"
    try:
        jsonschema.validate(
            json.loads(choice.message.content or ""), schema, format_checker=jsonschema.FormatChecker()
        )
    except (ValueError, jsonschema.ValidationError):
        click.echo(f"{task}, seed {seed}: {choice.message.content!r}", err=True)
        return "invalid"
    return "valid"


@click.command(help=__doc__)
@click.argument("url", default="http://127.0.0.1:8080")
@click.option("--replies", default=10, help="For each schema.")
@click.option("--max-tokens", default=80)
@click.option("--api-key", default="none")
def main(url: str, replies: int, max_tokens: int, api_key: str) -> None:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=api_key)
    model = client.models.list().data[0].id
    runs = [(task, seed) for task in TASKS for seed in range(replies)]
    with ThreadPoolExecutor(16) as pool:
        verdicts = list(pool.map(lambda run: judge(client, model, run[0], run[1], max_tokens), runs))

    kinds = ("valid", "invalid", "cut off")
    counts = Counter((task, verdict) for (task, _), verdict in zip(runs, verdicts, strict=True))
    table = Table("schema", *kinds, title=model)
    for task in TASKS:
        table.add_row(task, *(str(counts[task, kind]) for kind in kinds))
    table.add_row("all", *(str(verdicts.count(kind)) for kind in kinds), style="bold")
    Console().print(table)

    parsed = client.chat.completions.parse(
        model=model,
        messages=[{"role": "user", "content": "Invent a person."}],
        response_format=Person,
        temperature=1,
        seed=0,
    )
    click.echo(f"chat.completions.parse: {parsed.choices[0].message.parsed!r}")
    raise SystemExit("invalid" in verdicts)


if __name__ == "__main__":
    main()
