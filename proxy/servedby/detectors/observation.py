"""This is apart from ``base`` so that the data plane can make windows without importing numpy."""

from msgspec import Struct


class Observation(Struct, frozen=True):
    """Something that happened to a target. A detector matches on the kinds that concern it."""
