from types import SimpleNamespace

from servedby.conversations.kind import RequestKind
from servedby.dialects.follow_ups.app_request import ReplyFacts
from servedby.traffic.memory import Memory
from servedby.traffic.sampling.recent import MOST_HELD_BYTES, RecentRequests

HEAD = SimpleNamespace(target="/v1/chat/completions", headers={})


def test_large_requests_give_way_to_small_ones_and_all_memory_is_given_back():
    recent = RecentRequests(memory := Memory())
    recent.hold_for({"a": (), "b": ()})
    for target, size, length in [("a", 3, MOST_HELD_BYTES - 100), ("b", 0, 60), ("b", 1, 60)]:
        recent.add(target, RequestKind(size=size), HEAD, bytes(length), ReplyFacts())
    assert (len(recent.held("a")), len(recent.held("b")), memory.used) == (0, 2, 120)

    recent.hold_for({"b": [RequestKind(size=0)]})
    assert (list(recent.held("b")), memory.used) == ([RequestKind(size=1)], 60)
