import pytest

from mlxd.daemon.config.profile import with_defaults
from mlxd.daemon.config.schema import ModelSettings
from mlxd.protocol.generation import Chat, Constraint, Generation, Message, RawText, Sampling, Thinking


def chat(**kwargs):
    return Chat((Message("user", "Hi"),), template_kwargs=kwargs)


def test_a_request_overrules_its_name_even_with_zero():
    settings = ModelSettings(temperature=0.7, top_k=20, context=99, chat_template_kwargs={"a": 1, "b": 1})
    filled = with_defaults(Generation(chat(b=2), Sampling(temperature=0, seed=0)), settings)
    assert filled.sampling == Sampling(temperature=0, top_k=20, seed=0)
    assert (filled.context, filled.prompt.template_kwargs) == (99, {"a": 1, "b": 2})


def test_a_profiles_system_stop_and_seed_fill_only_what_a_request_leaves_open():
    settings = ModelSettings(system="Be brief.\nBe kind.", stop="END", seed=0)
    filled = with_defaults(Generation(chat()), settings)
    assert filled.prompt.messages == (Message("system", "Be brief.\nBe kind."), Message("user", "Hi"))
    assert (filled.stop, filled.sampling.seed) == (("END",), 0)
    held = Generation(Chat((Message("user", "Hi"),)), constraint=Constraint("regex", "END"))
    assert with_defaults(held, settings).stop == ()
    own = Generation(Chat((Message("system", "Mine."), Message("user", "Hi"))), Sampling(seed=5), stop=("x",))
    filled = with_defaults(own, settings)
    assert (filled.prompt.messages, filled.stop, filled.sampling.seed) == (own.prompt.messages, ("x",), 5)
    assert with_defaults(Generation(RawText("Hi")), settings).prompt == RawText("Hi")


def test_only_a_profile_can_say_that_its_model_thinks():
    assert with_defaults(Generation(chat()), ModelSettings(thinking=True)).thinks
    assert not with_defaults(Generation(chat(), thinking=Thinking(True)), ModelSettings()).thinks


def test_every_request_gets_its_own_seed_and_a_date():
    first, second = (with_defaults(Generation(chat()), ModelSettings()) for _ in range(2))
    assert first.sampling.seed != second.sampling.seed
    assert first.prompt.date


@pytest.mark.parametrize(
    ("prompt", "asked", "expected"),
    [
        (chat(), Thinking(), Thinking(enabled=False, budget=9)),
        (chat(), Thinking(enabled=True), Thinking(enabled=True, budget=9)),
        (chat(), Thinking(effort="high"), Thinking(enabled=True, effort="high")),
        (chat(enable_thinking=True), Thinking(), Thinking(enabled=True, budget=9)),
    ],
)
@pytest.mark.parametrize("off", [{"thinking": False}, {"chat_template_kwargs": {"enable_thinking": False}}])
def test_a_request_to_think_outranks_its_profile(prompt, asked, expected, off):
    filled = with_defaults(Generation(prompt, thinking=asked), ModelSettings(thinking_budget=9, **off))
    assert (filled.thinking, filled.prompt.template_kwargs) == (expected, {})


@pytest.mark.parametrize(
    ("settings", "asked", "expected"),
    [
        ({"thinking": True}, Thinking(budget=5), Thinking(True, budget=5)),
        ({"thinking_budget": 0}, Thinking(True), Thinking(True)),
    ],
)
def test_a_request_and_its_profile_together_never_stop_what_it_asked_for(settings, asked, expected):
    assert with_defaults(Generation(chat(), thinking=asked), ModelSettings(**settings)).thinking == expected


def test_a_request_not_to_think_outranks_its_profile():
    settings = ModelSettings(chat_template_kwargs={"enable_thinking": True, "reasoning_effort": "high"})
    filled = with_defaults(Generation(chat(), thinking=Thinking(False)), settings)
    assert (filled.thinking, filled.prompt.template_kwargs) == (Thinking(False), {})
