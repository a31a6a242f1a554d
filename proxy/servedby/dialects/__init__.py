"""The model APIs: how to address and build a request, and how to read a reply. No I/O.

A dialect is one file with a subclass of ``base.Dialect``, and one row in ``table``. ``sse`` cuts a stream
into events, and a dialect reads one event, or one whole JSON reply, into an ``Update``. Readers decode only
the fields that they need and never raise, because they also watch traffic that is not ours: see ``decoding``.

This package imports no other part.
"""
