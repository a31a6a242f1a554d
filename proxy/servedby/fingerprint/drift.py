"""Is this the model that answered before?"""

from enum import StrEnum


class DriftState(StrEnum):
    LEARNING = "learning"
    STABLE = "stable"
    SUSPECT = "suspect"
    CHANGED = "changed"
