"""The model APIs: how to build a request, and how to read an app's request or any reply. There is no I/O.

A dialect is one file with a subclass of ``base.Dialect``, and one row in ``table``.

- ``prompt.read_prompt`` reads an app's request into turns, tools and settings.
- ``reader`` reads a reply into a ``reply.Reply``, event by event or all at once.
- ``follow_ups`` turns an app's request into a follow-up.

Readers decode only the fields that they need and never raise, because they also watch traffic that is not
ours: see ``decoding``. This package imports no other part.
"""
