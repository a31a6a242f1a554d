"""What a round asks. The drift test needs every round to draw from one pool, under the same settings."""

import hashlib
import random

import msgspec

from servedby.audit.dossier import Dossier
from servedby.audit.entries import Round, decode_entry
from servedby.bank.bank import Bank
from servedby.config.schema import PROBES_PER_ROUND
from servedby.fingerprint.challenges import Challenge, ChallengePool, Wording
from servedby.probes.result import ProbeResult
from servedby.probes.sender import request_settings
from servedby.store import journal


class Questions(msgspec.Struct, frozen=True):
    challenges: tuple[Challenge, ...]
    setup: str
    reference_round: int | None
    reference_probes: tuple[ProbeResult, ...]  # The reference's answers to these same challenges.


def choose_questions(
    dossier: Dossier, bank: Bank | None, own_challenges: tuple[Challenge, ...], reference_round: int | None
) -> Questions:
    """Repeat the reference's latest round if it is new to this target, which costs the reference nothing."""
    pool = ChallengePool(_frozen_wordings(dossier, bank), own_challenges)
    trusted = _reference_probes(dossier, reference_round)

    challenges = tuple(probe.challenge for probe in trusted) or pool.draw(
        random.SystemRandom(), PROBES_PER_ROUND
    )
    return Questions(challenges, _setup(dossier, pool), reference_round, trusted)


def _frozen_wordings(dossier: Dossier, bank: Bank | None) -> tuple[Wording, ...]:
    """Keep the baseline's wordings through bank refreshes, unless the bank has none of them any more."""
    if bank is not None and bank.wordings and not set(dossier.memory.wordings) & set(bank.wordings):
        dossier.remember(wordings=bank.wordings)
    return dossier.memory.wordings


def _reference_probes(dossier: Dossier, position: int | None) -> tuple[ProbeResult, ...]:
    if dossier.target.reference is None or position is None or position == dossier.status.reference_round:
        return ()

    text = journal.read_entry(dossier.connection, dossier.target.reference, position)
    cause = decode_entry(text).cause if text else None
    return cause.probes if isinstance(cause, Round) else ()


def _setup(dossier: Dossier, pool: ChallengePool) -> str:
    """A digest of all that we control and that may shift the answers. Header values may be rotating keys."""
    target = dossier.target
    reference = dossier.config.target(target.reference) if target.reference else None
    parts = (
        request_settings(target),
        sorted(target.headers),
        pool.digest,
        reference and (reference.upstream, request_settings(reference)),
    )
    return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()[:16]
