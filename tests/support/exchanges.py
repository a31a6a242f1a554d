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
from servedby.traffic.sampling.measure import measure


@functools.cache
def exchanges(corpus):
    """Those that succeeded. Each gains the `model` that it asked for."""
    file = corpus.parent / "exchanges" / "exchanges.jsonl.zst"
    if not file.is_file():
        pytest.skip("no recorded exchanges beside the corpus")
    with zstandard.open(file) as stream:
        recorded = [json.loads(line) for line in io.TextIOWrapper(stream, encoding="utf-8")]

    found = []
    for exchange in recorded:
        route = route_of(exchange["path"])
        if route and exchange["status"] == 200 and exchange["body"].lstrip()[:1] in "{[de:":
            model = route[0].model_in_path(exchange["path"]) or exchange["request"]["model"]
            found.append(exchange | {"model": model})
    return found


def documents(exchange):
    """The reply, or each event of a stream."""
    if "event-stream" not in exchange["headers"]["content-type"]:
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


def sample(exchange):
    """Its labels and measurements, as the proxy would take them."""
    request, reply = json.dumps(exchange["request"]).encode(), observe(exchange)
    return measure(
        route_of(exchange["path"])[0], exchange["model"], request, len(request), reply, reply.model or ""
    )
