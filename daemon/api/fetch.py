"""The data of images and files. They are fetched only from the hosts that the owner has listed."""

import asyncio
import base64
import re
from collections.abc import Sequence

import aiohttp
from yarl import URL

from ...protocol.files import DATA_HEADER, BadFile

FETCH_SECONDS = 20
_MAX_REDIRECTS = 3
_REDIRECTS = (301, 302, 303, 307, 308)
_SCHEME = re.compile(r"\s*([a-z][a-z0-9+.-]{0,31}):", re.IGNORECASE)  # base64 has no colon


class Fetcher:
    """For one request, whose images share the limit on size."""

    def __init__(self, hosts: Sequence[str], max_bytes: int) -> None:
        self._hosts = [URL(f"//{host}") for host in hosts]
        self._max_bytes, self._received = max_bytes, 0
        self._fetches: dict[URL, asyncio.Task[str]] = {}

    async def data(self, source: str) -> str:
        """The file in base64, or the source itself if it holds that. Raises `BadFile`."""
        if not source:
            raise BadFile("it has no data. Send it in base64: mlxd keeps no uploaded files")
        if DATA_HEADER.match(source) or not (match := _SCHEME.match(source)):
            return source
        if (scheme := match[1].lower()) == "data":
            raise BadFile("a data: URL must be in base64")
        if scheme not in ("http", "https"):
            raise BadFile(f"{scheme}: addresses are never read. Send its data, in base64")
        if (url := self._allowed(source)) not in self._fetches:
            self._fetches[url] = asyncio.create_task(self._fetch(url))
        return await self._fetches[url]

    def _allowed(self, address: str) -> URL:
        try:
            if self._is_listed(url := URL(address.strip())):
                return url
        except ValueError:
            raise BadFile("its address is not a valid URL") from None
        host = str(url.host_port_subcomponent)[:255]  # the host may be listed with another port
        raise BadFile(
            f"mlxd does not fetch from {host!r}. Send its data, in base64, "
            "or list the host under image_hosts in the server's config"
        )

    async def _fetch(self, url: URL) -> str:
        # No proxy from the environment, no cookies, and no compression to inflate past the limit.
        session = aiohttp.ClientSession(
            headers={"Accept-Encoding": "identity", "User-Agent": "mlxd"},
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
        )
        try:
            async with session, asyncio.timeout(FETCH_SECONDS):
                file = await self._follow(session, url)
        except TimeoutError:
            raise BadFile(f"{url.raw_host} did not send it within {FETCH_SECONDS} seconds") from None
        except (aiohttp.ClientError, ValueError) as error:
            raise BadFile(f"it could not be fetched from {url.raw_host} ({type(error).__name__})") from None
        return (await asyncio.to_thread(base64.b64encode, file)).decode()

    def _is_listed(self, url: URL) -> bool:
        return any(
            host.raw_host == url.raw_host and host.explicit_port in (None, url.port) for host in self._hosts
        )

    async def _follow(self, session: aiohttp.ClientSession, url: URL) -> bytearray:
        for _ in range(_MAX_REDIRECTS + 1):
            async with session.get(url, allow_redirects=False) as response:
                if response.status == 200:
                    return await self._read(response)
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    raise BadFile(f"{url.raw_host} answered with status {response.status}")
                target = url.join(URL(response.headers["Location"]))
            places = [(url.scheme, url.port), *([("https", 443)] if url.port == 80 else [])]
            stays = target.raw_host == url.raw_host and (target.scheme, target.port) in places
            if not (stays and self._is_listed(target)):
                raise BadFile(f"{url.raw_host} redirects to another server, which is not followed")
            url = target
        raise BadFile(f"{url.raw_host} redirects more than {_MAX_REDIRECTS} times")

    async def _read(self, response: aiohttp.ClientResponse) -> bytearray:
        too_large = BadFile(f"a request may fetch at most {self._max_bytes} bytes (max_body)")
        if (response.content_length or 0) > self._max_bytes:
            raise too_large
        file = bytearray()
        async for chunk in response.content.iter_any():
            self._received += len(chunk)
            if self._received > self._max_bytes:
                raise too_large
            file += chunk
        return file
