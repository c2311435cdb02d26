"""Schemas, patterns, grammars, tools, and what a chat template renders."""

import itertools
import json
from functools import partial, reduce
from typing import Any

from . import CHAT, FULL, Case, chat

STRING = {"type": "string"}
_serial = itertools.count()


def output(**constraint: Any) -> dict[str, Any]:
    """With no thought, in which the model could spend all its tokens unconstrained."""
    return chat(structured_outputs=constraint, enable_thinking=False, max_tokens=40, temperature=1, seed=0)


def regex(source: str) -> dict[str, Any]:
    return output(regex=source)


def grammar(source: str) -> dict[str, Any]:
    return output(grammar=source)


def schema(value: Any) -> dict[str, Any]:
    return output(json=value)


def pattern(source: str) -> dict[str, Any]:
    return schema({"properties": {"a": STRING | {"pattern": source}}, "required": ["a"]})


def tools(schemas: list[Any], choice: str = "required", description: str = "") -> dict[str, Any]:
    functions = [
        {"name": f"tool_{n}", "description": description, "parameters": each}
        for n, each in enumerate(schemas)
    ]
    return chat(tools=[{"type": "function", "function": each} for each in functions], tool_choice=choice)


def usual_tool(n: int) -> dict[str, Any]:
    properties = {
        f"path_{n}": STRING | {"description": "The file to read"},
        "limit": {"type": "integer", "minimum": 0, "maximum": 1000 + n},
        "mode": {"enum": ["read", "write"]},
        "since": STRING | {"format": "date-time"},
    }
    return {"type": "object", "properties": properties, "required": [f"path_{n}"]}


def complex_tool(n: int) -> dict[str, Any]:
    members = {"a": STRING | {"pattern": f"^[a-z]{{1,{n + 2}}}$"}, "b": STRING | {"format": "email"}}
    more = {"items": {"type": "array", "items": {"type": "object", "properties": members}}}
    return usual_tool(n) | {"properties": usual_tool(n)["properties"] | more}


def complex_tools() -> dict[str, Any]:
    return tools([complex_tool(n) for n in range(250)]) | {"max_tokens": 40}


def complex_schema() -> dict[str, Any]:
    return schema({"anyOf": [complex_tool(n) for n in range(250)]})


def slow_grammar() -> dict[str, Any]:
    return grammar("\n" * 250_000 + f'root ::= "{next(_serial)}"')


def rules(count: int, body: str, last: str) -> str:
    """Rule N is `body` with the name of rule N + 1 in it."""
    return "".join(f"\nr{n}: {body.format(f'r{n + 1}')}" for n in range(count)) + f"\nr{count}: {last}"


def nested(depth: int, wrap: Any, inner: Any = STRING) -> Any:
    return reduce(lambda value, _: wrap(value), range(depth), inner)


def tool_loop(calls: int, arguments: str = "{}") -> dict[str, Any]:
    call = {"id": "a", "type": "function", "function": {"name": "tool_0", "arguments": arguments}}
    exchange = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "."},
    ]
    body = tools([{}], "auto")
    return body | {"messages": body["messages"] + exchange * calls}


def parallel_calls(turns: int, calls: int) -> dict[str, Any]:
    body, function = tools([{}], "auto"), {"name": "tool_0", "arguments": "{}"}
    for turn in range(turns):
        ids = [f"{turn}.{n}" for n in range(calls)]
        made = [{"id": id, "type": "function", "function": function} for id in ids]
        body["messages"].append({"role": "assistant", "tool_calls": made})
        body["messages"] += [{"role": "tool", "tool_call_id": id, "content": "."} for id in ids]
    return body


def continued(body: dict[str, Any], text: str) -> dict[str, Any]:
    messages = [*body["messages"], {"role": "assistant", "content": text}]
    return body | {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}


def keyed(values: Any) -> dict[str, Any]:
    return {"type": "object", "propertyNames": {"enum": list("abcdefgh")}, "additionalProperties": values}


AMBIGUOUS = 'start: s "\\u0001"\ns: s s | s s s | /[a-z ]/'
EITHER = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(30)]
MANY_KEYS = {"$defs": {"a": {"required": [f"k{n}" for n in range(9000)]}}}
# The grammar takes only the constant, and the validator then backtracks through each pattern.
SLOW_TO_CHECK = {"const": "a" * 30, "not": {"anyOf": [{"pattern": rf"^(a*)*\1b{n}"} for n in range(500)]}}

USUAL = {
    "wrap-up phrase, 2,000 characters": lambda: chat(
        thinking_token_budget=0, thinking_wrap_up="Done. " * 333
    ),
    "400 tools, required": lambda: tools([usual_tool(n) for n in range(400)]),
    "1,024 tools, auto": lambda: tools([{"properties": {"path": STRING}}] * 1024, "auto", "Reads a file."),
    "schema, 1,000 optional properties": lambda: schema(
        {"properties": {f"p{n}": STRING for n in range(1000)}}
    ),
    "schema, enum of 19,000": lambda: schema({"enum": [f"c{n * 7919}" for n in range(19_000)]}),
    "schema, oneOf of 6,000 constants": lambda: schema({"oneOf": [{"const": n} for n in range(6000)]}),
    "schema, 64 levels": lambda: schema(nested(62, lambda items: {"type": "array", "items": items})),
    "schema, long strings": lambda: schema(STRING | {"minLength": 3000, "maxLength": 100_000}),
    "schema, 128 choices": lambda: schema(usual_tool(0)) | {"n": 128},
    "12,000 choices": lambda: output(choice=[f"city {n * 7919}" for n in range(12_000)]),
    "regex, 20,000 words": lambda: regex("|".join(f"w{n * 7919}" for n in range(20_000))),
    "GBNF, 300 rules": lambda: grammar(
        "root ::= r0" + rules(300, '"a" {0} | "b"', '"c"').replace(":", " ::=")
    ),
    "tool loop, 1,000 calls": partial(tool_loop, 1000),
}
WORST = {
    "regex, a? 12,000 times": partial(regex, "a?" * 12_000),
    "regex, a? 4,000 times, late": partial(regex, "[bc]{70}" + "a?" * 4000),
    "regex, nested counts": partial(regex, "((a{100}){100}){100}"),
    "regex, a billion letters, late": partial(regex, "[bc]{20}a{1000000000}"),
    "regex, a billion letters, later": lambda: regex("[bc]{60}a{1000000000}") | {"max_tokens": 80},
    "regex, exponential automaton": partial(regex, "[a-z ]*[a-m][a-z ]{40}!"),
    "regex, Unicode classes": partial(regex, r"\p{L}" * 50_000),
    "regex, folded Unicode classes": partial(regex, "(?i)" + r"[\p{L}--a]" * 25_000),
    "regex, 130,000 groups deep": partial(regex, "(" * 130_000 + ")" * 130_000),
    "regex, a full body": lambda: regex("a" * FULL),
    "pattern, open brackets": partial(pattern, "[" * 250_000),
    "pattern, 3,000 look-aheads": partial(pattern, "^" + "".join(f"(?=.+{n}x)" for n in range(3000))),
    "pattern, backtracking": partial(pattern, r"^(?!x)(.*)*(.*)*\1\2!$"),
    "Lark, open strings": partial(grammar, '"\\' * 130_000),
    "Lark, a chain of 15,000 rules": partial(grammar, "start: r0" + rules(15_000, "{0}", '"a"')),
    "Lark, doubling rules": partial(grammar, 'start: ("b"|"c") r0' + rules(40, "{0} {0}", '"a"')),
    "Lark, doubling text": partial(grammar, 'start: ("b"|"c") r0' + rules(40, "{0} {0}", f'"{"a" * 1000}"')),
    "Lark, doubling text, late": lambda: (
        grammar("start: /[bc]{60}/ r0" + rules(40, "{0} {0}", f'"{"a" * 1000}"')) | {"max_tokens": 80}
    ),
    "Lark, a long literal": partial(grammar, f'start: ("b"|"c") "{"a b " * 60_000}"'),
    "Lark, ambiguous": partial(grammar, AMBIGUOUS),
    "Lark, ambiguous, 128 choices": lambda: grammar(AMBIGUOUS) | {"n": 128},
    "Lark, ambiguous, continued": lambda: continued(grammar(AMBIGUOUS), "some words " * 20_000),
    "GBNF, blank lines": partial(grammar, "\n" * 250_000 + 'root ::= "a"'),
    "schema, 2^30 alternatives": partial(schema, {"allOf": EITHER}),
    "schema, nested key lists": lambda: schema(nested(12, keyed)),
    "schema, shared negations": partial(
        schema, {"anyOf": [{"not": {"$ref": "#/$defs/a"}}] * 3000} | MANY_KEYS
    ),
    "schema, slow to check": partial(schema, SLOW_TO_CHECK),
    "schema, 3,000 key patterns": lambda: schema(
        {"patternProperties": {f"^a{n}.*c$": {} for n in range(3000)}}
    ),
    "1,024 large tools, required": lambda: tools([{"properties": {f"p{n}": {} for n in range(90)}}] * 1024),
    "tools, a full body of text": lambda: tools([{}] * 1024, "auto", "word " * (FULL // 5200)),
    "tools, 2,000,000 values": lambda: tools([{"enum": [""] * 2_000_000}], "auto"),
    "tools, 240,000 values": lambda: tools([{"enum": ["<"] * 240_000}], "auto"),
    "template arguments, 2,000,000 values": lambda: chat(chat_template_kwargs={"a": [""] * 2_000_000}),
    "a call's arguments, 10,000,000 arrays": lambda: tool_loop(1, '{"a":[' + "[]," * 10_000_000 + "0]}"),
    "a call's arguments, a full body": lambda: tool_loop(1, json.dumps({"a": "word " * (FULL // 5)})),
    "tool loop, 10,000 messages": partial(tool_loop, 4999),
}

CASES = [
    *(Case(name, CHAT, body, must_answer=True) for name, body in USUAL.items()),
    Case("16 clients with one schema of 250 tools", CHAT, complex_schema, clients=16, must_answer=True),
    Case("8 clients with the same 250 tools", CHAT, complex_tools, clients=8, must_answer=True),
    *(Case(name, CHAT, body) for name, body in WORST.items()),
    Case("4 clients who break one lexer", CHAT, WORST["regex, a billion letters, later"], clients=4),
    Case("8 slow grammars, whose clients leave", CHAT, slow_grammar, clients=8, leave_after=1),
    Case(
        "slow template, 300 calls in a turn", CHAT, partial(parallel_calls, 1, 300), "slow", must_answer=True
    ),
    Case("slow template, 9,990 calls in a turn", CHAT, partial(parallel_calls, 1, 9990), "slow"),
    Case("slow template, 160 turns of 60 calls", CHAT, partial(parallel_calls, 160, 60), "slow"),
]
