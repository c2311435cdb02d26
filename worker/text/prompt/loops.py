"""Rewrites two kinds of loop that make a template take time in the square of the number of messages.

Gemma 4's template sets a flag in place of `break`, and idles through the remaining messages. gpt-oss's
searches all later messages from each tool call. With 2,000 messages, the rewrite takes Gemma 4's from 0.8 s
to 0.07 s, and gpt-oss's from 0.1 s to 0.02 s. With 10,000 they take 0.35 s and 0.14 s.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from jinja2 import nodes

# For each search, by its number: the list that it last went through, and a range of it with no match.
Searched = dict[int, tuple[list[Any], int, int]]

_MUTATORS = {*dir(list), *dir(dict)} - {*dir(tuple), *dir(Mapping)}  # such as `append` and `update`


def shorten_loops(template: nodes.Template) -> None:
    changes_data = any(node.attr in _MUTATORS for node in template.find_all(nodes.Getattr))
    for number, loop in enumerate(list(template.find_all(nodes.For))):
        branch = loop.body[0] if len(loop.body) == 1 else None
        if not isinstance(branch, nodes.If) or loop.else_ or loop.test or loop.recursive:
            continue
        match loop.target, loop.iter:
            case nodes.Name(name=index), nodes.Call(node=nodes.Name(name="range")):
                _break_when_idle(branch, changing={index, "loop"})
            case nodes.Name(name=item), nodes.Getitem(
                node=items, arg=nodes.Slice(start=start, stop=None, step=None)
            ):
                if not (start and _only_sets_flag(branch, item)):
                    continue
                # After one match the search can only set its flag again.
                branch.body.append(nodes.Break(lineno=branch.lineno))
                if not changes_data and all(name.name == item for name in branch.find_all(nodes.Name)):
                    arguments = [start, nodes.Const(number), nodes.Name("_searched", "load")]
                    loop.iter = nodes.Filter(
                        items, "unsearched", arguments, [], None, None, lineno=loop.lineno
                    )


def _only_sets_flag(search: nodes.If, item: str) -> bool:
    match search.body, search.elif_, search.else_:
        case [nodes.Assign(target=nodes.NSRef(name=flag), node=nodes.Const())], [], []:
            return flag != item and not search.find(nodes.Call)  # a call may change something else
    return False


def _break_when_idle(branch: nodes.If, changing: set[str]) -> None:
    """An iteration that only reads the flag changes nothing, so every later one would do the same."""
    stop = nodes.Break(lineno=branch.lineno)
    match branch:
        case nodes.If(test=nodes.Getattr(node=nodes.Name(name=name)), body=[]) if name not in changing:
            branch.body = [stop]
        case nodes.If(test=nodes.Not(node=nodes.Getattr(node=nodes.Name(name=name))), elif_=[], else_=[]):
            branch.else_ = [] if name in changing else [stop]


def unsearched(items: list[Any], start: int, number: int, searched: Searched) -> Iterator[Any]:
    """`items[start:]`, less the items that this search has already found not to match."""
    start = slice(start, None).indices(len(items))[0]
    last, begin, end = searched.get(number, (None, 0, 0))
    for at in range(end if last is items and begin <= start <= end else start, len(items)):
        yield items[at]
        if type(items[at]) is not dict:  # a namespace, which the template can change
            start = at + 1
        searched[number] = items, start, at + 1
