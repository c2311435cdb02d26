"""The workers: which are loaded, who waits for them, and what happens when one dies."""

from aiohttp import web

from .pool import Pool
from .records import ModelCard, RequestRecord
from .requests.stream import Stream

POOL = web.AppKey("pool", Pool)

__all__ = ["POOL", "ModelCard", "Pool", "RequestRecord", "Stream"]
