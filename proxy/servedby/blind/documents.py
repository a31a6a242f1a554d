"""The names, requests and replies of the blind API, shared by the proxy and its command line."""

from typing import Annotated

from msgspec import Meta, Struct

from servedby.dialects.base import Api

MODEL = "blindtest/blind"
SESSION_HEADER = "X-Servedby-Session"
SESSIONS_PATH = "/v1/blind/sessions"
RATINGS_PATH = "/v1/blind/ratings"

LOWEST_SCORE = 1
HIGHEST_SCORE = 5
LONGEST_NOTE = 1000

# A name goes back out in a header, so it is kept to what a header can hold.
SessionName = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9._:-]{1,128}\Z")]


class SessionRequest(Struct, frozen=True, forbid_unknown_fields=True):
    apis: Annotated[frozenset[Api], Meta(min_length=1)] = frozenset({Api.CHAT})  # What the client speaks.
    other_than: SessionName | None = None  # The session whose model the new one must not have.


class NewSession(Struct, frozen=True):
    session: str
    api: Api


class RatingRequest(Struct, frozen=True, forbid_unknown_fields=True):
    session: SessionName
    score: Annotated[int, Meta(ge=LOWEST_SCORE, le=HIGHEST_SCORE)]
    note: Annotated[str, Meta(max_length=LONGEST_NOTE)] | None = None


class RatingReceipt(Struct, frozen=True):
    replaced: bool  # The session had a rating already.


class RatingNote(Struct, frozen=True):
    at: float
    target: str
    score: int
    note: str


class RatingSummary(Struct, frozen=True):
    count: int
    mean: float | None = None
    interval: tuple[float, float] | None = None  # 95%, for the mean.


class Fingerprinted(Struct, frozen=True):
    """The ratings that a model got while its fingerprint said one thing."""

    attribution: str | None
    identity: str
    drift: str
    scores: RatingSummary


class ModelRatings(Struct, frozen=True):
    target: str
    upstream: str
    model: str
    scores: RatingSummary
    fingerprints: list[Fingerprinted]


class Ratings(Struct, frozen=True):
    models: list[ModelRatings]
    overall: RatingSummary
    withheld: int  # Ratings of the asking session, which count in `overall` alone.
