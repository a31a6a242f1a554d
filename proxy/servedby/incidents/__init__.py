"""Incidents: when a target served the wrong model, and how much traffic that touched.

A *spell* is one unbroken time of the wrong model. An *incident* is one spell, or several that follow each
other within a day. A *trail* is one detector's good and bad observations, from which a spell gets its dates.

``tracker`` is the pure step from the detectors' findings to a spell, ``incident`` adds a spell's traffic to
it, and ``sentences`` puts both into words.
"""
