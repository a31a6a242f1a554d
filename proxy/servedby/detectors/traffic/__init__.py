"""The detectors that judge apps' traffic, with a package for each topic of the manual.

``shares``, ``cases`` and ``piles`` are the tests that they have in common.
"""
