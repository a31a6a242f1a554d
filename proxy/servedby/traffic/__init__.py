"""The data plane: forwards apps' requests byte for byte, and watches them go by.

A request travels one way. ``plane`` accepts it, ``routing`` picks its upstream, and
``forward`` moves its bytes through ``wire`` with the heads that ``heads`` writes. On the way, ``body`` finds
the model that it names and ``observer`` reads the reply. When it is over, ``watcher`` counts it in the
``ledger`` and has ``sampling`` measure it. Nothing that only watches may fail a request: see ``faults``.

While the ``guard`` acts at an upstream, ``holding`` keeps each request back until its model is known. A
blocked one is refused, or ``failover`` sends it to a spare, whose key ``wire`` keeps out of the reply.
``results`` says how the latest requests went.

This package may import the configuration and the dialects. It knows the audit plane only through the
``Verdicts`` protocol and the windows that it is asked for.
"""
