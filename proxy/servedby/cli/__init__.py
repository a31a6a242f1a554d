"""The command line: a module or a folder for each command that ``main`` lists, and what is ``shared``.

A command parses its flags, calls the part that does the work and prints the result. It may import any part,
and nothing imports it.
"""
