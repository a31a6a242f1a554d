"""The audit plane: when each target is probed, what that may cost, and the record of what came of it.

    scheduler -> round -> probes -> detectors -> journal, state -> board

``schedule``, ``pacing`` and ``budget`` decide whether a round may go. The database is the only truth:
``state`` makes every change to a target in it, and ``board`` is this replica's copy of each ``status``,
which metrics, pages and the guard read without I/O.
"""
