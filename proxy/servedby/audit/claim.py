"""The claim that a target is the expected model: its identity test, and whether a mismatch counts."""

from collections.abc import Sequence
from enum import StrEnum

from msgspec import Struct, field
from msgspec.structs import replace

from servedby.audit.readings import identity_of
from servedby.audit.tracking import Track, answers_of
from servedby.fingerprint.identity import Identity, IdentityState, update_identity
from servedby.fingerprint.numbers import Numbers
from servedby.fingerprint.packing import Packed
from servedby.fingerprint.scoring import POOL_SIZE, Scorer


class Pardon(StrEnum):
    """Why a mismatch does not count. It covers the model now answering, and lapses with it."""

    ACCEPTED = "accepted"
    NEW_BANK = "new_bank"


class Claim(Struct, frozen=True, omit_defaults=True):
    expect: str | None = None
    identity: Identity = field(default_factory=Identity)
    # A mismatch that rests on more than one round, whose probes may all have reached one stray backend.
    confirmed: bool = False
    pardon: Pardon | None = None

    @property
    def is_mismatch(self) -> bool:
        return self.identity.state is IdentityState.MISMATCH

    @property
    def is_broken(self) -> bool:
        return self.confirmed and self.pardon is None


def update_claim(claim: Claim, answers: Sequence[Numbers], scorer: Scorer, rate: float) -> Claim:
    for answer in answers:
        claim = _with(claim, update_identity(claim.identity, answer, scorer, claim.expect, rate))
    return claim


def restart_claim(claim: Claim, answers: Sequence[Packed], scorer: Scorer, rate: float) -> Claim:
    """Judge these answers alone, with no pardon."""
    return _with(Claim(claim.expect), identity_of(answers, claim.expect, scorer, rate))


def rescore_claim(claim: Claim, track: Track, expect: str | None, scorer: Scorer, rate: float) -> Claim:
    """Carry a claim over to a new bank, which may neither raise a page nor hide one."""
    was = claim.identity.state
    same_question = expect == claim.expect
    claim = replace(claim, expect=expect)
    if claim.is_mismatch:
        return replace(claim, identity=replace(claim.identity, expected=expect))

    # The settled answers are from before any swap that may be under way, so they show the bank's part.
    settled = identity_of(track.settled or answers_of(track.recent), expect, scorer, rate)
    was_content = was in (IdentityState.MATCH, IdentityState.UNLISTED)
    if settled.state is IdentityState.MISMATCH or (was_content and settled.state is IdentityState.UNDECIDED):
        return _with(replace(claim, pardon=claim.pardon or Pardon.NEW_BANK), settled)

    if same_question and IdentityState.UNLISTED not in (was, settled.state):
        return claim
    return _with(claim, settled)


def _with(claim: Claim, identity: Identity) -> Claim:
    tally = identity.tally
    corroborated = tally.answers > POOL_SIZE and tally.clean_run == 0

    return replace(
        claim,
        identity=identity,
        confirmed=identity.state is IdentityState.MISMATCH and (claim.confirmed or corroborated),
        pardon=None if identity.state is IdentityState.MATCH else claim.pardon,
    )
