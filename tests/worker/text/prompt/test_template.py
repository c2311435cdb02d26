"""The shortcuts that make templates fast change nothing that they write."""

import threading
from concurrent.futures import CancelledError
from itertools import count
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2.sandbox import SandboxedEnvironment

from mlxd.protocol.cancellation import run_cancellable
from mlxd.protocol.errors import RequestError
from mlxd.protocol.generation import Chat, Message, Tool
from mlxd.worker.runtime.background import Lane, lane_for
from mlxd.worker.text.prompt import template as rendering
from mlxd.worker.text.prompt.entries import Entries, ShapedTemplate
from mlxd.worker.text.prompt.template import Template

MESSAGES = [{"role": role, "last": role == "user"} for role in ("user", "assistant", "tool", "user", "tool")]
FIND = "{{ i }}{% set ns.done = messages[i].role == 'tool' %}"


@pytest.mark.parametrize(
    "loop",
    [
        "{% for i in range(5) %}{% if not ns.done %}FIND{% endif %}{% endfor %}",
        "{% for i in range(5) %}{% if ns.done %}{% elif i %}FIND{% else %}-{% endif %}{% endfor %}",
        "{% for i in range(5) %}{% if not ns.done %}FIND{% else %}-{% endif %}{% endfor %}",
        "{% for i in range(5) %}{% if not ns.done %}FIND{% elif i == 4 %}-{% endif %}{% endfor %}",
        "{% for i in range(5) %}{% if ns.done %}-{% else %}FIND{% endif %}{% endfor %}",
        "{% for i in range(5) %}{% if not ns.done %}FIND{% endif %},{% endfor %}",
        "{% for i in range(5) %}{% if not ns.set %}FIND{% endif %}{% else %}none{% endfor %}",
        "{% for i in range(5) %}{% if not loop.first %}{{ loop.previtem }}{% endif %}{% endfor %}",
        "{% for i in range(5) %}{% if i.real %}{% else %}0{% endif %}{% endfor %}",
        "{% for i in range(-2, 3) %}{% if not i.real %}0{% endif %}{% endfor %}",
        "{% for m in messages %}{% if not m.last %}{{ m.get('role').upper() }}{% endif %}{% endfor %}",
        "{% for m in messages[1:] %}{% if m.last %}{% set ns.done = true %}{% endif %}{% endfor %}",
        "{% for m in messages[1:] %}{% if m.role %}{% set ns.done = m.role %}{% endif %}{% endfor %}",
        "{% for m in messages[:] %}{% if m.last %}{% set ns.done = 1 %}{% else %}-{% endif %}{% endfor %}",
        "{% for m in messages[:] %}{% if m.last %}{% set ns.done = 1 %}-{% endif %}{% endfor %}",
        "{% for i in c[:] %}{% if c.pop() %}{% set ns.done = 1 %}{% endif %}{% endfor %}{{ c }}",
        "{% for n in [namespace(), ns][:] %}{% if n %}{% set n.done = 1 %}{% endif %}{% endfor %}",
    ],
)
def test_a_loop_writes_what_it_does_in_plain_jinja(loop):
    start = "{% set ns = namespace(done=false, set=true) %}{% set c = [1, 2] %}"
    source = start + loop.replace("FIND", FIND) + "{{ ns.done }}"
    expected = SandboxedEnvironment().from_string(source).render(messages=MESSAGES)
    assert Template(source, {}).render(MESSAGES) == expected


class Scan:
    reads = 0

    @property
    def done(self):
        self.reads += 1
        return self.reads > 3


@pytest.mark.parametrize("test", ["{% if not scan.done %}", "{% if scan.done %}{% else %}"])
def test_a_loop_ends_once_its_flag_is_set(test):
    source = "{% for i in range(1000) %}" + test + "{{ i }}{% endif %}{% endfor %}"
    assert Template(source, {}).render([], variables={"scan": (scan := Scan())}) == "012"
    assert scan.reads == 4


def test_a_search_ends_at_its_first_find():
    search = "{% for m in messages[1:] %}{% if scan.done %}{% set ns.found = true %}{% endif %}{% endfor %}"
    source = "{% set ns = namespace(found=false) %}" + search + "{{ ns.found }}"
    assert Template(source, {}).render(MESSAGES * 10, variables={"scan": (scan := Scan())}) == "True"
    assert scan.reads == 4


SEARCH = "{% for m in items[start:] %}{% if m.done %}{% set ns.found = true %}{% endif %}{% endfor %}"


def searches(between=""):
    start = "{% for start in starts %}{% set ns = namespace(found=false) %}"
    return start + SEARCH + "{{ ns.found }}" + between + "{% endfor %}"


@pytest.mark.parametrize("between", ["", "{{ items[0].update(done=true) }}"])
@settings(max_examples=60, derandomize=True)
@given(flags=st.lists(st.booleans(), min_size=1, max_size=6), starts=st.lists(st.integers(-7, 7), max_size=6))
def test_repeated_searches_find_what_they_do_in_plain_jinja(between, flags, starts):
    def variables():
        return {"items": [{"done": flag} for flag in flags], "starts": starts}

    expected = SandboxedEnvironment().from_string(searches(between)).render(variables())
    assert Template(searches(between), {}).render([], variables=variables()) == expected


def test_repeated_searches_read_each_item_once():
    class Never:
        reads = 0

        def __bool__(self):
            self.reads += 1
            return False

    variables = {"items": [{"done": (never := Never())}] * 100, "starts": range(100)}
    assert Template(searches(), {}).render([], variables=variables) == "False" * 100
    assert never.reads == 100


ENDLESS = [
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "{{ ([[messages] * 99999] * 99999) | tojson(indent=1) }}",
]


def tick(monkeypatch, seconds):
    """Each reading of the clock moves it on."""
    monkeypatch.setattr(rendering, "time", SimpleNamespace(thread_time=count(step=seconds).__next__))


@pytest.mark.parametrize("source", ENDLESS)
def test_rendering_ends_at_its_limit_or_with_its_request(source, monkeypatch):
    template, ended = Template(source, {}), threading.Event()
    threading.Timer(0.02, ended.set).start()
    with pytest.raises(CancelledError):
        run_cancellable(lambda: template.render([]), ended)
    tick(monkeypatch, 0.1)
    with pytest.raises(RequestError, match=r"takes more than 1\.5 s"):
        template.render([])


def exchange(calls, results):
    return [{"role": "assistant", "tool_calls": [{}] * calls}, *[{"role": "tool"}] * results]


def test_a_conversation_has_time_for_each_message_unless_one_turn_is_very_long(monkeypatch):
    tick(monkeypatch, 0.005)
    template, usual = Template("{% for m in messages %}.{% endfor %}", {}), exchange(64, 64) * 10
    assert template.render(usual) == "." * 650
    for long_turn in (exchange(65, 1), exchange(1, 65)):
        with pytest.raises(RequestError, match=r"takes more than 1\.0 s: .* in one turn"):
            template.render(usual + long_turn)
        assert template.render(long_turn) == "." * len(long_turn)


def test_plain_text_never_queues_behind_a_long_conversation():
    hi = Message("user", "Hi")
    assert lane_for(Chat((hi,) * 1000)) is Lane.TEXT
    assert lane_for(Chat((hi,) * 1001)) is Lane.BULK


def test_the_sandbox_still_hides_internals():
    with pytest.raises(RequestError, match="unsafe"):
        Template("{{ '{0.__class__.__name__}'.format(messages) }}", {}).render([])


def test_a_template_that_changes_its_tools_changes_no_later_prompt():
    source = "{% for tool in tools or [] %}{{ tool.pop('function') }}{% endfor %}"
    entries, tools = Entries(ShapedTemplate(Template(source, {}))), (Tool("first"),)
    first, second = (Template(source, {}).render([], entries.tools(tools)) for _ in range(2))
    assert first == second == "{'name': 'first', 'parameters': {}}"
