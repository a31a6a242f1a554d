"""Evidence archives: one target's journal for a period, with all that it takes to recompute its verdicts.

``export`` writes one from the database, and ``verify`` checks one offline, with ``replay`` for the verdicts.
``archive`` is the container and its limits, ``contents`` the shapes inside it, and ``report`` the page that a
person reads.
"""
