"""The names that a config gives to models. They are checked without the disk, whose state may change."""

from collections.abc import Collection

from ..home import Home
from .file import ConfigError, key_path
from .schema import Config


def alias_owners(config: Config) -> dict[str, str]:
    return {alias: name for name, table in config.models.items() for alias in table.aliases}


def check_names(config: Config, home: Home, command_line: Collection[str] = ()) -> None:
    taken = {*config.models, *command_line}
    for name, table in config.models.items():
        for alias in table.aliases:
            if alias in taken:
                key = key_path("models", name, "aliases")
                raise ConfigError(f"{home.config}: {key}: {alias!r} is already a name")
            taken.add(alias)
    owners = alias_owners(config)
    for name in config.models:
        trail = [name]
        while (table := config.models.get(trail[-1])) and table.model and table.model != trail[-1]:
            trail.append(owners.get(table.model, table.model))
            if trail[-1] in trail[:-1]:
                key = key_path("models", trail[-1], "model")
                raise ConfigError(f"{home.config}: {key}: the names form a loop: {' -> '.join(trail)}")
