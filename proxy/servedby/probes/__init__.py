"""Sending probes and reading their replies.

``sender`` decides the order and the retries, ``attempt`` makes one request under its deadlines, and ``reply``
reads what comes back. What a probe asks, and what its answer means, is in ``kinds``, one file each.
"""
