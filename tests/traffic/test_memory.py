from servedby.traffic.memory import Memory


def test_copies_share_a_part_of_the_cap_and_the_guard_may_fill_the_rest():
    memory = Memory(300)
    first, second, guard = memory.hold(), memory.hold(), memory.hold(for_guard=True)

    assert [first.resize(60), second.resize(41), second.resize(40)] == [True, False, True]
    assert [guard.resize(201), guard.resize(200), first.resize(10)] == [False, True, True]
    assert memory.used == 250


def test_a_hold_that_is_released_or_dropped_gives_its_bytes_back():
    memory = Memory(300)
    released, dropped = memory.hold(), memory.hold()
    released.resize(10)
    dropped.resize(20)

    released.release()
    del dropped

    assert memory.used == 0
