"""A simulated provider, for the demo and the tests. Nothing that it says comes from a real model.

``models`` holds the simulated models, and ``bank`` makes a reference file from them. ``provider`` serves them
in every API, and ``switches`` lists the ways in which it can be told to misbehave. A request is read into a
``question``. ``replies`` decides what is said, ``billing`` what is billed, and ``wire`` how both are written.
``agent`` is the other side: an app that runs a tool loop.

It reads requests and writes replies with its own code, so that it is an independent witness in the tests.
Only the command line imports it.
"""
