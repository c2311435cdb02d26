"""Small schemas, and ways to test a grammar with a `Player`."""

import json
from itertools import islice

from mlxd.protocol.generation import Constraint

from .formats import allowed_tokens


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def schema(value):
    return Constraint("json_schema", json.dumps(value))


def obeys(player, script, **request):
    """Plays a script that the grammar must allow token for token."""
    outcome = player.start(**request)
    for token in player.ids(script):
        if not outcome.finish:
            assert token in allowed_tokens(outcome.reply), player.frontend.detokenize(
                [*outcome.tokens, token]
            )
            outcome.push(token)
    return outcome


def finished(player, **request):
    """The first few replies that end before the token limit."""
    babbled = (player.babble(seed, **request) for seed in range(20))
    outcomes = list(islice((outcome for outcome in babbled if outcome.finish != "length"), 3))
    assert len(outcomes) == 3
    return outcomes
