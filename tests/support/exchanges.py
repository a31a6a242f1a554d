"""Real exchanges with providers. They lie beside the corpus, and are not part of this project."""

import functools
import io
import json

import pytest
import zstandard
from multidict import CIMultiDict

from servedby.dialects.table import route_of
from servedby.traffic.memory import Memory
from servedby.traffic.observer import observer_for


@functools.cache
def recorded(corpus, name):
    """The lines of one file of recordings."""
    file = corpus.parent / "exchanges" / name
    if not file.is_file():
        pytest.skip("no recorded exchanges beside the corpus")
    with (zstandard.open if name.endswith(".zst") else open)(file, "rb") as stream:
        return [json.loads(line) for line in io.TextIOWrapper(stream, encoding="utf-8")]


@functools.cache
def exchanges(corpus, name="exchanges.jsonl.zst"):
    """Those that succeeded. Each gains the `model` that it asked for."""
    found = []
    for exchange in recorded(corpus, name):
        route = route_of(exchange["path"])
        if route and exchange["status"] == 200 and exchange["body"].lstrip()[:1] in "{[de:":
            model = route[0].model_in_path(exchange["path"]) or exchange["request"]["model"]
            found.append(exchange | {"model": model})
    return found


def documents(exchange):
    """The reply, or each event of a stream."""
    if "event-stream" not in exchange["headers"].get("content-type", "event-stream"):
        return [json.loads(exchange["body"])]
    return [json.loads(line[5:]) for line in exchange["body"].split("\n") if line.startswith("data: {")]


def observe(exchange):
    observer = observer_for(*route_of(exchange["path"]), 200, CIMultiDict(exchange["headers"]), Memory())
    observer.keeps_copy = True
    body = exchange["body"].encode()
    for offset in range(0, len(body), 4096):
        observer.feed(body[offset : offset + 4096])
    observer.close()
    return observer
