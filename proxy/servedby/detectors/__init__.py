"""What the answers and the traffic say about a target. Everything here is pure, so the journal replays.

A detector is one file and one row in ``table``. ``base`` says what it is given, and what its finding holds.
``monitor`` runs the table over an observation, and gathers the findings into a ``verdict``. Only a detector
itself reads its memory.
"""
