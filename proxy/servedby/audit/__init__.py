"""The audit plane. An answer travels one way through it:

    schedule, budget -> prober -> entries -> monitor -> recorder -> board -> incidents -> announcer

``schedule``, ``budget``, ``monitor``, ``entries`` and ``incidents`` are pure. ``recorder`` holds the
transactions that apply them to the database, and ``auditor`` is the loop that drives it all. The database is
the only truth: ``board`` is each replica's copy of it, which metrics, pages and the guard read without I/O.

It may import the store, the bank, the dialects and the mathematics, and never ``traffic``.
"""
