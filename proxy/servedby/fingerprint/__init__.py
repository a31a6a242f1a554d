"""The mathematics: what a list of numbers says about the model that wrote it.

``challenges`` asks for a list, ``numbers`` reads it, and ``features`` describes its habits. From there:

- Attribution asks which bank model the answers resemble. ``scoring`` holds the result types and the
  protocol that ``discriminant`` and ``modeltrace`` implement; ``screen`` sets aside lists that no
  language model wrote.
- The discriminant is made by ``fitting``, and ``calibration`` measures how far to trust it: between two
  models (``pairs``), against models that the bank lacks (``novelty``) and against generators (``habits``).
- ``identity`` adds up the evidence that the answers are not the expected model's, with ``rivalry``.
- ``drift`` tests them against a target's own earlier answers, and needs no bank.

Nothing here does I/O or imports another part of servedby. Bad arguments raise ``ValueError``.
"""
