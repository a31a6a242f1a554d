"""A one-off audit, with no proxy and no database.

``run`` follows a ``plan``. It finds the API (``discovery``), and sends ``rounds`` with the sender that
``serve`` uses, while ``recompute`` takes ``saved`` ones instead. Either way ``judge`` scores them into a
``report``, in lmfpd's format. ``app_prompt`` compares answers with and without an app's system prompt, and
``tokenizer`` identifies a tokenizer from token counts.

``agent`` holds a made-up ``conversation`` with tools, which ends in a test of ``copying``. It then asks side
``questions``, and looks for hidden ``caps``. ``audit`` gives its exchanges to the detectors of ``serve``,
whose findings become the ``rows`` of the ``scorecard``.

This package prints nothing.
"""
