import asyncio
import os

import psutil
import pytest

from mlxd.protocol import validation
from mlxd.protocol.errors import RequestError
from support.server import is_gone, wait_until

UNIQUE = {"uniqueItems": True}


def checkers():
    return [psutil.Process(validation._child.run(os.getpid))]


def test_checks_share_a_process_and_replace_one_that_has_gone():
    asyncio.run(validation.check("a list", UNIQUE, "[1,\n2]"))
    (first,) = checkers()
    with pytest.raises(RequestError, match="uniqueItems"):
        asyncio.run(validation.check("a list", UNIQUE, "[1, 1]"))
    assert checkers() == [first]

    first.terminate()
    wait_until(lambda: is_gone(first))
    asyncio.run(validation.check("a list", UNIQUE, str(list(range(30_000)))))
    (second,) = checkers()
    assert second != first
