"""What the answers and the traffic say about a target. Everything here is pure, so the journal replays.

A detector is one file and one row in ``table``; ``base`` says what it is given and what it returns.
``monitor`` runs the table over an observation, ``rules`` holds what one detector means for another, and
``verdict`` is the result as the rest of the product reads it.
"""
