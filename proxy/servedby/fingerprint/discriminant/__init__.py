"""The default scorer, a linear discriminant, and all that is measured when it is fitted to a bank.

``fitting`` makes it, and ``calibration`` measures how far to trust it, also against models outside the bank
(``novelty``). ``habits`` tells a generator's list from a model's. ``scorer`` holds the result.
"""
