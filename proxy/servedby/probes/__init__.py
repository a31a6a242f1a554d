"""Sending probes and reading their replies.

``sender`` decides the order and the retries, ``attempt`` makes one request under its deadlines, and
``receiver`` reads what comes back. Each file in ``kinds`` says what one kind of probe asks, and what its
answer means.
"""
