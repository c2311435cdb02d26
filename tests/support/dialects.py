"""What the API tests share: a tool, scripts for the Qwen3 echo model, and the official clients."""

import json

import anthropic
import ollama
import openai

END = "<|im_end|>"
WEATHER = {
    "type": "object",
    "required": ["city"],
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
}
FUNCTION = {"name": "weather", "description": "Forecast", "parameters": WEATHER}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
RESPONSES_TOOLS = [{"type": "function", **FUNCTION}]
ANTHROPIC_TOOLS = [{"name": "weather", "description": "Forecast", "input_schema": WEATHER}]
VERDICT = {
    "type": "object",
    "required": ["ok"],
    "additionalProperties": False,
    "properties": {"ok": {"type": "boolean"}},
}


def call(name: str = "weather", **arguments) -> str:
    return (
        f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    )


def user(content) -> list[dict]:
    return [{"role": "user", "content": content}]


def openai_client(server) -> openai.OpenAI:
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="none", max_retries=0, _strict_response_validation=True
    )


def anthropic_client(server) -> anthropic.Anthropic:
    return anthropic.Anthropic(
        base_url=server.url, api_key="none", max_retries=0, _strict_response_validation=True
    )


def ollama_client(server) -> ollama.Client:
    return ollama.Client(server.url)
