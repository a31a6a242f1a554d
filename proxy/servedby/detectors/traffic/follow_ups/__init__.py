"""The detector that judges follow-ups, and says how much of the traffic they speak for.

``follow_up`` is its step. ``reading`` turns each follow-up into a check, with the help of ``recount``.
``checks`` adds them up, ``doubt`` decides what follows from that, and ``alarm`` words the result.
``kinds`` remembers the traffic and its tests, from which ``checked_share`` works out what is left to test.
"""
