"""The command line: one small module a command, listed in ``main``.

A command parses its flags, calls the part that does the work and prints the result. It may import any part,
and nothing imports it.
"""
