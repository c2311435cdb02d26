import pytest

from support.dialects import anthropic_client, ollama_client, openai_client


@pytest.fixture(scope="session")
def qwen(scripter):
    return scripter("qwen3")


@pytest.fixture(scope="session")
def openai_sdk(echo_server):
    with openai_client(echo_server) as client:
        yield client


@pytest.fixture(scope="session")
def anthropic_sdk(echo_server):
    with anthropic_client(echo_server) as client:
        yield client


@pytest.fixture(scope="session")
def ollama_sdk(echo_server):
    with ollama_client(echo_server) as client:
        yield client
