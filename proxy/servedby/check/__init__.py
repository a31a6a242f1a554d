"""A one-off audit, with no proxy and no database.

``run`` sends rounds with the sender that ``serve`` uses, and ``recompute`` takes ``saved`` ones instead.
Either way ``judge`` scores them into a ``report``, in lmfpd's format, with the detectors of ``serve``
(``monitor``). ``app_prompt`` compares answers with and without an app's system prompt, and ``tokenizer``
identifies a tokenizer from token counts.

This package prints nothing.
"""
