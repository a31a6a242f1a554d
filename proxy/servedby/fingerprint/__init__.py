"""The mathematics: what a list of numbers says about the model that wrote it.

``challenges`` asks for a list, ``numbers`` reads it, and ``features`` describes its habits. From there:

- Attribution asks which bank model the answers resemble. ``scoring`` holds the result types and the
  protocol that ``discriminant`` and ``modeltrace`` implement; ``screen`` sets aside lists that no
  language model wrote.
- ``identity`` adds up the evidence that the answers are not the expected model's, with ``rivalry``. ``pairs``
  says what one answer is worth between two models.
- ``drift`` tests them against a target's own earlier answers, and needs no bank.

Nothing here does I/O, or imports more of servedby than ``units``. Bad arguments raise ``ValueError``.
"""
