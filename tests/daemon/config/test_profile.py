import pytest

from mlxd.daemon.config.profile import with_defaults
from mlxd.daemon.config.schema import ModelSettings
from mlxd.protocol.generation import Chat, Generation, Message, Sampling, Thinking


def chat(**kwargs):
    return Chat((Message("user", "Hi"),), template_kwargs=kwargs)


def test_a_request_overrules_its_name_even_with_zero():
    settings = ModelSettings(temperature=0.7, top_k=20, context=99, chat_template_kwargs={"a": 1, "b": 1})
    filled = with_defaults(Generation(chat(b=2), Sampling(temperature=0, seed=0)), settings)
    assert filled.sampling == Sampling(temperature=0, top_k=20, seed=0)
    assert (filled.context, filled.prompt.template_kwargs) == (99, {"a": 1, "b": 2})


def test_every_request_gets_its_own_seed_and_a_date():
    first, second = (with_defaults(Generation(chat()), ModelSettings()) for _ in range(2))
    assert first.sampling.seed != second.sampling.seed
    assert first.prompt.date


@pytest.mark.parametrize(
    ("prompt", "asked", "expected"),
    [
        (chat(), Thinking(), Thinking(enabled=False, budget=9)),
        (chat(), Thinking(enabled=True), Thinking(enabled=True, budget=9)),
        (chat(), Thinking(effort="high"), Thinking(effort="high")),
        (chat(enable_thinking=True), Thinking(), Thinking(budget=9)),
    ],
)
def test_a_wish_to_think_is_not_undone_by_the_name(prompt, asked, expected):
    settings = ModelSettings(thinking=False, thinking_budget=9)
    assert with_defaults(Generation(prompt, thinking=asked), settings).thinking == expected
