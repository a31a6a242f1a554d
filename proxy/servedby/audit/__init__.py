"""The audit plane. An answer travels one way through it:

    schedule, budget -> sender -> monitor -> dossier -> board -> incidents -> announcer

``schedule``, ``budget``, ``monitor`` and ``incidents`` are pure. ``rounds`` holds the two transactions that
apply them to a target's ``dossier``, and ``clerk`` commits them. ``runner`` sends the round between the two,
and ``auditor`` is the loop that starts it when it is due. The database is the only truth: ``board`` is each
replica's copy of it, which metrics, pages and the guard read without I/O.

It may import the store, the bank, the dialects and the mathematics, and never ``traffic``.
"""
