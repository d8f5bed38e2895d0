"""What can be done with an object, or with a prefix."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from megatron_ext.common.objects.failures import Changed, PastTheEnd
from megatron_ext.common.objects.retries import request
from megatron_ext.common.objects.urls import split

# A request has a timeout, and one that fails starts over.
_LARGEST_READ = 2**25


@dataclass(frozen=True)
class Stored:
    url: str
    size: int
    etag: str


@dataclass(frozen=True)
class Listing:
    objects: list[Stored]
    # The URLs of the prefixes one level down, without a final slash. A recursive listing has none.
    folders: list[str]


def _stored(url: str, meta: dict[str, Any]) -> Stored:
    """Azure quotes an ETag in a head, and not in a listing."""
    etag = '"' + (meta["e_tag"] or "").strip('"') + '"'
    return Stored(f"{split(url)[0]}/{meta['path']}", meta["size"], etag)


def head(url: str) -> Stored:
    return _stored(url, request(url, lambda client, key: client.head(key)))


def find(url: str) -> Stored | None:
    with suppress(FileNotFoundError):
        return head(url)
    return None


def listing(url: str, recursive: bool = False) -> Listing:
    """What lies below `url` as a folder, sorted by URL. It is empty where there is nothing."""
    bucket, prefix = split(url)
    if recursive:
        found, folders = request(url, lambda client, key: client.list(key or None, chunk_size=1000).collect()), []
    else:
        level = request(url, lambda client, key: client.list_with_delimiter(key or None))
        found, folders = level["objects"], level["common_prefixes"]
    # Some tools make an empty object to stand for a folder.
    objects = (_stored(url, meta) for meta in found if meta["path"] != prefix)
    return Listing(sorted(objects, key=lambda one: one.url), sorted(f"{bucket}/{folder}" for folder in folders))


def read(url: str, start: int = 0, length: int | None = None, etag: str | None = None) -> bytes:
    """As from a file, it gives less at the end. With an `etag`, it raises `Changed` if the object has another."""
    parts, end = [], 2**63 if length is None else start + length
    with suppress(PastTheEnd):
        while start < end:
            content, meta = request(url, partial(_get, start, min(end, start + _LARGEST_READ), etag))
            parts.append(content)
            start, end, etag = start + _LARGEST_READ, min(end, meta["size"]), etag or meta["e_tag"]
    return b"".join(parts)


def _get(start: int, end: int, etag: str | None, client: Any, key: str) -> tuple[Any, dict[str, Any]]:
    result = client.get(key, options={"range": (start, end)} | ({"if_match": etag} if etag else {}))
    meta = result.meta
    return result.bytes(), meta


def put(
    url: str, content: bytes, new: bool = False, etag: str | None = None, guard: Callable[[], None] = lambda: None
) -> str:
    """The object appears whole or not at all. Returns its ETag. `guard` runs before each try, and may raise.

    If it must be `new` and is not, this raises `FileExistsError`. If it must have an `etag` and has not, `Changed`.
    """
    mode, tries = "create" if new else {"e_tag": etag} if etag else "overwrite", 0

    def send(client: Any, key: str) -> str:
        nonlocal tries
        tries += 1
        if etag and url.startswith("gs:"):  # which compares generations, not ETags
            meta = client.get(key, options={"head": True, "if_match": etag}).meta
            return client.put(key, content, mode={"version": meta["version"]})["e_tag"]
        return client.put(key, content, mode=mode, use_multipart=False)["e_tag"]

    try:
        return request(url, send, guard)
    except (FileExistsError, Changed):
        # An earlier try may have arrived, and only its answer been lost.
        if tries > 1 and (found := head(url)).size == len(content) and read(url, etag=found.etag) == content:
            return found.etag
        raise


def delete(*urls: str) -> None:
    """Objects of one bucket, in no order. One that is missing is no error."""
    keys = [split(url)[1] for url in urls]
    try:
        if urls:
            request(urls[0], lambda client, _: client.delete(keys if keys[1:] else keys[0]))
    except FileNotFoundError:  # only S3 passes over those
        for url in urls if urls[1:] else ():
            delete(url)
