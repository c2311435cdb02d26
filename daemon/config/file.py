"""Reads `config.toml`, and says what is wrong with it."""

import difflib
import json
import re
import tomllib
import unicodedata
from collections.abc import Collection, Iterable
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from ..home import Home, StartError
from .network import is_loopback
from .schema import Config, ModelSettings, ModelTable

Table = TypeVar("Table", bound=BaseModel)


class ConfigError(StartError):
    """Names the key and the cause."""


def read_config(home: Home) -> Config:
    return parse_config(read_text(home), home)


def read_text(home: Home) -> str:
    """Empty if there is no file."""
    try:
        return home.config.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        return ""
    except UnicodeDecodeError:
        raise ConfigError(f"{home.config} is not UTF-8 text: save it with that encoding") from None
    except OSError as error:
        raise ConfigError(f"{home.config} cannot be read: {error.strerror}") from None


def parse_config(text: str, home: Home) -> Config:
    try:
        data = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{home.config} is not valid TOML: {error}{_look_alike(text, error)}") from None
    return validate(Config, data, str(home.config))


def validate(table: type[Table], data: dict[str, Any], source: str) -> Table:
    try:
        return table.model_validate(data)
    except ValidationError as error:
        raise ConfigError(f"{source}: " + "; ".join(map(_describe, error.errors()))) from None


def check_names(config: Config, home: Home, command_line: Collection[str] = ()) -> None:
    """Refuses aliases that clash and profiles that form a loop. The disk, which may change, is not read."""
    taken = {*config.models, *command_line}
    for name, table in config.models.items():
        for alias in table.aliases:
            if alias in taken:
                key = key_path("models", name, "aliases")
                raise ConfigError(f"{home.config}: {key}: {alias!r} is already a name")
            taken.add(alias)
    for name in config.models:
        trail = [name]
        while (table := config.models.get(trail[-1])) and table.model:
            if (base := spelled_as(table.model, taken)) == trail[-1]:
                break
            trail.append(config.alias_owners.get(base, base))
            if trail[-1] in trail[:-1]:
                key = key_path("models", trail[-1], "model")
                raise ConfigError(f"{home.config}: {key}: the names form a loop: {' -> '.join(trail)}")


def check_exposure(config: Config) -> None:
    if not (is_loopback(config.host) or config.api_keys or config.allow_no_key):
        raise ConfigError(
            f"host: other machines can reach {config.host}, so it needs an API key. "
            "Set api_keys, or allow_no_key = true to serve anyone on the network."
        )


def key_path(*steps: str | int) -> str:
    """A key as TOML spells it."""
    names = [step for step in steps if isinstance(step, str)]
    return ".".join(n if re.fullmatch(r"[\w-]+", n) else json.dumps(n, ensure_ascii=False) for n in names)


def spelled_as(name: str, known: Collection[str]) -> str:
    """The known name that reads the same, or else `name`. Only the Finder stores accents decomposed."""
    if name in known or name.isascii():
        return name
    composed = unicodedata.normalize("NFC", name[:1000])  # its time is quadratic in a run of accents
    return next((each for each in known if unicodedata.normalize("NFC", each) == composed), name)


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" (did you mean {close[0]!r}?)" if close else ""


def _look_alike(text: str, error: Exception) -> str:
    """Names the character at fault where the eye would miss it, as with a curly quote."""
    if place := re.search(r"line (\d+), column (\d+)", str(error)):
        line, column = map(int, place.groups())
        character = text.split("\n")[line - 1][column - 1 : column]
        if not character.isascii():
            return f". The character there is a {unicodedata.name(character, 'non-ASCII one').lower()}"
    return ""


def _describe(problem: ErrorDetails) -> str:
    place = problem["loc"]
    match problem["type"]:
        case "extra_forbidden":
            cause = _unknown_key(place, problem["input"])
        case "model_type" | "dict_type":
            cause = "expected a table"
        case "list_type":
            cause = 'expected a list, such as ["one", "two"]'
        case "int_type" | "float_type" | "bool_type" if isinstance(problem["input"], str):
            wanted = "true or false" if problem["type"] == "bool_type" else "a number"
            cause = f"expected {wanted}, with no quotes"
        case _:
            cause = problem["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    return f"{key_path(*place)}: {cause}"


def _unknown_key(place: tuple[str | int, ...], value: object) -> str:
    key, at_top = str(place[-1]), len(place) == 1
    if at_top and key in ModelTable.model_fields:
        return "this key belongs under [defaults] or [models.NAME]"
    if not at_top and key in Config.model_fields:
        return "this key belongs at the top of the file, before any [table]"
    if place[0] == "models" and isinstance(value, dict) and not suggestion(key, ModelTable.model_fields):
        return f'unknown key (a name with dots needs quotes: [models."{place[1]}.{key}"])'
    table = Config if at_top else ModelTable if place[0] == "models" else ModelSettings
    return "unknown key" + suggestion(key, table.model_fields)
