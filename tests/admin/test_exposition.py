"""Our text is what prometheus_client would write."""

from hypothesis import given, strategies
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from servedby.admin.exposition import family


@given(strategies.text(), strategies.text('\\"\n{}0,='), strategies.floats(-1e5, 1e5))
def test_any_label_is_written_as_the_library_writes_it(target, kind, value):
    registry = CollectorRegistry()
    Gauge("servedby_x", "Help.", ("target", "kind"), registry=registry).labels(target, kind).set(value)

    ours = family("x", "Help.", ("target", "kind"), [((target, kind), value), (("left", "out"), None)])
    assert ours == generate_latest(registry).decode()
