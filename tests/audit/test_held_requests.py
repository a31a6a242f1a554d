from types import SimpleNamespace

from servedby.conversations.kind import RequestKind
from servedby.dialects.follow_ups.app_request import ReplyFacts
from servedby.traffic.memory import Memory
from servedby.traffic.sampling.recent import MOST_HELD_BYTES, RecentRequests

HEAD = SimpleNamespace(target="/v1/chat/completions", headers={})


def test_large_requests_give_way_to_small_ones_and_all_memory_is_given_back():
    recent = RecentRequests(memory := Memory())
    recent.hold_for(["a", "b"])
    for target, size, length in [("a", 3, MOST_HELD_BYTES - 100), ("b", 0, 60), ("b", 1, 60)]:
        recent.add(target, RequestKind(size=size), HEAD, bytes(length), ReplyFacts())
    assert (len(recent.held("a")), len(recent.held("b")), memory.used) == (0, 2, 120)

    recent.hold_for(["a"])
    assert (recent.held("b"), memory.used) == ({}, 0)


def test_the_four_longest_of_a_kind_are_held_and_each_is_used_once():
    recent, lengths = RecentRequests(Memory()), []
    recent.hold_for(["a"])
    for length in (10, 50, 20, 60, 30, 5):
        recent.add("a", RequestKind(), HEAD, bytes(length), ReplyFacts())

    while request := recent.held("a").get(RequestKind()):
        lengths.append(len(request.body))
        recent.drop("a", request)
    assert lengths == [60, 50, 30, 20]


def test_a_spare_request_gives_way_before_the_only_one_of_a_larger_kind():
    recent = RecentRequests(memory := Memory())
    recent.hold_for(["a"])
    for size, length in [(3, MOST_HELD_BYTES - 100), (0, 60), (0, 70)]:
        recent.add("a", RequestKind(size=size), HEAD, bytes(length), ReplyFacts())

    assert (len(recent.held("a")), memory.used) == (2, MOST_HELD_BYTES - 30)


def test_a_long_request_gives_way_after_one_minute_and_none_is_held_for_over_two(monkeypatch):
    clock, recent = SimpleNamespace(), RecentRequests(memory := Memory())
    monkeypatch.setattr("servedby.traffic.sampling.recent.time", clock)
    for now, length in [(0, 50), (61, 10)]:
        clock.monotonic = lambda now=now: now
        recent.hold_for(["a"])
        recent.add("a", RequestKind(), HEAD, bytes(length), ReplyFacts())
    assert len(recent.held("a")[RequestKind()].body) == 10

    clock.monotonic = lambda: 121
    recent.hold_for(["a"])
    assert memory.used == 10
