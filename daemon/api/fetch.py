"""Fetches images and files, from the hosts that the owner has listed and from nowhere else."""

import asyncio
import base64
from collections.abc import Sequence

import aiohttp
from yarl import URL

FETCH_SECONDS = 20
_MAX_REDIRECTS = 3
_REDIRECTS = (301, 302, 303, 307, 308)


class NotFetched(Exception):
    """The message completes "Could not process image 2: "."""


class Fetcher:
    """For one request, whose images share the limit on size."""

    def __init__(self, hosts: Sequence[str], max_bytes: int) -> None:
        self._hosts = [URL(f"//{host}") for host in hosts]
        self._max_bytes, self._received = max_bytes, 0

    def allowed(self, address: str) -> URL:
        try:
            url = URL(address.strip())
            listed = self._is_listed(url)
        except ValueError:
            raise NotFetched("its address is not a valid URL") from None
        if not listed:
            host = str(url.host_port_subcomponent)[:255]  # the host may be listed with another port
            raise NotFetched(
                f"mlxd does not fetch from {host!r}. Send its data, in base64, "
                "or list the host under image_hosts in the server's config"
            )
        return url

    async def get(self, url: URL) -> str:
        """The file, in base64."""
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
            raise NotFetched(f"{url.raw_host} did not send it within {FETCH_SECONDS} seconds") from None
        except (aiohttp.ClientError, ValueError) as error:
            raise NotFetched(
                f"it could not be fetched from {url.raw_host} ({type(error).__name__})"
            ) from None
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
                    raise NotFetched(f"{url.raw_host} answered with status {response.status}")
                target = url.join(URL(response.headers["Location"]))
            places = [(url.scheme, url.port), *([("https", 443)] if url.port == 80 else [])]
            stays = target.raw_host == url.raw_host and (target.scheme, target.port) in places
            if not (stays and self._is_listed(target)):
                raise NotFetched(f"{url.raw_host} redirects to another server, which is not followed")
            url = target
        raise NotFetched(f"{url.raw_host} redirects more than {_MAX_REDIRECTS} times")

    async def _read(self, response: aiohttp.ClientResponse) -> bytearray:
        too_large = NotFetched(f"a request may fetch at most {self._max_bytes} bytes (max_body)")
        if (response.content_length or 0) > self._max_bytes:
            raise too_large
        file = bytearray()
        async for chunk in response.content.iter_any():
            self._received += len(chunk)
            if self._received > self._max_bytes:
                raise too_large
            file += chunk
        return file
