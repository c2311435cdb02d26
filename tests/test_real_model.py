"""A trained model, downloaded by its Hugging Face name and served to the official SDK."""

import os
from typing import Literal

import openai
import pydantic
import pytest
from huggingface_hub.constants import HF_HUB_CACHE

from support.dialects import CHAT_TOOLS, user
from support.server import Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Country(pydantic.BaseModel):
    capital: str = pydantic.Field(max_length=20)
    continent: Literal["Africa", "America", "Asia", "Europe", "Oceania"]


@pytest.mark.timeout(900)  # the first run downloads 270 MB
def test_the_openai_sdk_streams_and_parses(tmp_path):
    hub = {name: value for name, value in os.environ.items() if name.startswith("HF_")}
    env = {"HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": HF_HUB_CACHE} | hub
    question = {
        "model": MODEL,
        "messages": [{"role": "user", "content": "What is the capital of France?"}],
        "temperature": 0,
    }
    with Server(tmp_path, MODEL, env=env, start_seconds=600) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        assert [(model.id, model.context_length) for model in client.models.list()] == [(MODEL, 8192)]

        whole = client.chat.completions.create(**question, max_tokens=10).choices[0].message.content
        chunks = client.chat.completions.create(**question, max_tokens=10, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole
        assert "Paris" in whole

        parsed = client.chat.completions.parse(**question, response_format=Country).choices[0].message.parsed
        assert "Paris" in parsed.capital

        def with_tools(messages, **fields):
            fields |= {"messages": messages, "tools": CHAT_TOOLS}
            return client.chat.completions.create(**question | fields).choices[0].message

        assert with_tools(user("Hi"), max_tokens=2).content.startswith("Hello")
        asked = user("What is the weather in Oslo?")
        turn = with_tools(asked, tool_choice="required", max_tokens=60)
        assert '"Oslo"' in turn.tool_calls[0].function.arguments
        result = {"role": "tool", "tool_call_id": turn.tool_calls[0].id, "content": "Snow, -7 degrees"}
        assert "-7" in with_tools([*asked, turn.model_dump(exclude_none=True), result], max_tokens=30).content
