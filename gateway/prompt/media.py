"""Finds the images, sounds and videos of a request that an engine would have to fetch."""

from collections.abc import Iterator
from typing import Any

from gateway.prompt.fields import Fields, read

# Some engines ignore a part's `type`, so each member with one of these names counts.
_KINDS = ("image", "video", "audio", "time_series", "file")
_MEDIA = frozenset(name for kind in _KINDS for name in (kind, f"{kind}_url", f"input_{kind}"))
_LOCATIONS = ("url", "path", "file_url")
# In these, `data` is bare base64, and only text that has a scheme is fetched.
_BASE64 = ("input_audio", "input_video", "file")
_POOLING_INPUTS = ("input", "messages", "query", "documents")


def references_in(content: object) -> Iterator[str]:
    """Each source in these content parts that is not the data itself: a URL, or a local path."""
    if isinstance(content, list):
        for part in content:
            if not isinstance(part, str):
                yield from references_in(part)
    elif isinstance(content, dict):
        for name in _MEDIA.intersection(content):
            yield from _sources(name, content[name])
        if isinstance(content.get("type"), str) and content["type"] in _MEDIA:
            yield from _sources("", [*map(content.get, _LOCATIONS), content.get("source")])
        if "content" in content:
            yield from references_in(content["content"])


def references_in_pooling(fields: Fields) -> Iterator[str]:
    """The same for embeddings and rerank, whose inputs are mostly texts or token ids."""
    for name in _POOLING_INPUTS:
        if name in fields and b"{" in bytes(fields[name]):
            yield from references_in(read(fields, name, Any))


def _sources(name: str, value: object) -> Iterator[str]:
    if isinstance(value, list):
        for each in value:
            yield from _sources(name, each)
    elif isinstance(value, dict):
        yield from _sources(name, [*map(value.get, _LOCATIONS)])
        for data in (value.get("data"), value.get("file_data")):
            if isinstance(data, str) and (":" in data[:16] or name not in (*_BASE64, "")):
                yield from _sources(name, data)
    elif isinstance(value, str) and value and not value.startswith("data:"):
        yield value
