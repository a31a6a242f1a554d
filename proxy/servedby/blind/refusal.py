"""The errors that a blind client sees."""

from servedby.traffic.outcomes import Failure, RequestOutcome


class Refusal(Failure):
    """Its message is always our own, and never depends on which model is hidden."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(RequestOutcome.REJECTED, status, code, message)
