"""A client's images and video. The library would open any path, so it only ever gets data from here."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import httpx

from tpu_models.server.errors import ApiError
from tpu_models.server.openai.bodies import Image, Message, Text
from tpu_models.server.options import Options

FETCH_SECONDS = 10
_REDIRECTS = 3


async def read_messages(messages: Sequence[Message], options: Options) -> list[dict[str, Any]]:
    """As the library takes them. Files and downloads together may be as large as a body."""
    parts = [part for message in messages if isinstance(message.content, list) for part in message.content]
    if sum(not isinstance(part, Text) for part in parts) > options.max_images:
        raise ApiError(f"A request may have {options.max_images} images and videos. See --max-images.")
    bytes_left = options.max_body_bytes
    plain: list[dict[str, Any]] = []
    for part in parts:
        if isinstance(part, Text):
            plain.append({"type": "text", "text": part.text})
            continue
        kind, link = ("image", part.image_url) if isinstance(part, Image) else ("video", part.video_url)
        data = await _read(link if isinstance(link, str) else link.url, options, bytes_left)
        if (bytes_left := bytes_left - len(data)) < 0:
            raise ApiError(f"The images and videos are past the limit of {options.max_body_bytes:,} bytes.")
        plain.append({"type": kind, kind: data})
    rest = iter(plain)
    dumped = [message.model_dump(exclude_none=True) for message in messages]
    for message in dumped:
        if isinstance(message.get("content"), list):
            message["content"] = [next(rest) for _ in message["content"]]
        elif message["role"] == "assistant":
            message.setdefault("content", "")
    return dumped


async def _read(url: str, options: Options, max_bytes: int) -> str | bytes:
    """Files and downloads stop soon after `max_bytes` bytes."""
    scheme = url[:8].lower()
    if scheme.startswith("data:"):
        return url
    if scheme.startswith(("http://", "https://")):
        return await _fetch(url, options.media_domains, max_bytes)
    if scheme.startswith(("file:", "/")) and options.media_folder is not None:
        return await asyncio.to_thread(_read_file, url, options.media_folder, max_bytes)
    raise ApiError(
        f"{url!r:.80} is not a data: URL. Files need --allowed-local-media-path, and an absolute path."
    )


def _read_file(url: str, folder: Path, max_bytes: int) -> bytes:
    try:
        split = urlsplit(url)
        path = Path(unquote(split.path) if split.scheme else url).resolve()
        if split.netloc in ("", "localhost") and path.is_relative_to(folder.resolve()) and path.is_file():
            with path.open("rb") as file:
                return file.read(max_bytes + 1)
    except (OSError, RuntimeError, ValueError):
        pass
    # One answer for every cause, so that it tells nothing about other folders.
    raise ApiError(f"{url!r:.200} is not a readable file within --allowed-local-media-path.")


async def _fetch(url: str, domains: Sequence[str], max_bytes: int) -> bytes:
    try:
        first = target = httpx.URL(url)
        if not _is_listed(first, domains):
            raise ApiError(f"The host of {url!r:.200} is not in --allowed-media-domains. Send a data: URL.")
        # Off the event loop, since it reads the certificates. Compressed data could unpack to any size.
        client = await asyncio.to_thread(
            httpx.AsyncClient, headers={"Accept-Encoding": "identity"}, timeout=None, trust_env=False
        )
        async with asyncio.timeout(FETCH_SECONDS), client:
            for _ in range(1 + _REDIRECTS):
                async with client.stream("GET", target) as response:
                    if response.next_request is None:
                        return await _download(response, max_bytes)
                    target = response.next_request.url
                if target.raw_host != first.raw_host or not _is_listed(target, domains):
                    raise ApiError(f"{url!r:.200} redirects to another host.")
    except TimeoutError:
        raise ApiError(f"{url!r:.200} did not arrive within {FETCH_SECONDS} seconds.") from None
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise ApiError(f"Cannot fetch {url!r:.200}: {error}") from None
    raise ApiError(f"{url!r:.200} redirects more than {_REDIRECTS} times.")


def _is_listed(url: httpx.URL, domains: Sequence[str]) -> bool:
    host = f"[{url.host}]" if ":" in url.host else url.host
    port = url.port
    port = {"http": 80, "https": 443}.get(url.scheme, 0) if port is None else port
    return 0 < port < 2**16 and any(domain.lower() in (host, f"{host}:{port}") for domain in domains)


async def _download(response: httpx.Response, max_bytes: int) -> bytes:
    if not response.is_success:
        raise ValueError(f"its server answered {response.status_code}.")
    data = bytearray()
    async for chunk in response.aiter_raw():
        data += chunk
        if len(data) > max_bytes:
            break
    return bytes(data)
