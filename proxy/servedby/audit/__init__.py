"""The audit plane: when each target is probed, what that may cost, and the journal of what came of it.

    scheduler -> runner -> a job's probes -> detectors -> journal, status_writer -> status_cache

Each kind of probing is one of the ``jobs``. The database is the only truth: ``status_writer`` makes every
change to a target in it. ``status_cache`` is this replica's copy of each ``status``, which the metrics, the
pages and the guard read without I/O.
"""
