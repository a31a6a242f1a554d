"""A simulated provider, for the demo and the tests. Nothing that it says comes from a real model.

``models`` holds the simulated models and ``bank`` a reference file made from them. ``provider`` serves them
in every dialect (``wire``). ``switches`` lists the ways in which it can be told to misbehave, and ``replies``
and ``tokens`` carry them out.

It may import the dialects and the mathematics. Only the command line imports it.
"""
