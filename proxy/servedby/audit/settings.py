"""A target's settings as the audit stores and compares them. No digest here depends on a key."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable

import msgspec

from servedby.audit.budget import false_alarm_rate
from servedby.bank.bank import REASONING_FIELDS, sets_reasoning
from servedby.config.schema import Config, Target
from servedby.detectors.base import Policy
from servedby.dialects.model_names import ModelName
from servedby.fingerprint.challenges import ChallengePool
from servedby.secret import SecretSource

# Parts of the names of fields by which a target's `body` can add to the prompt.
_INPUT_FIELDS = re.compile("system|instruction|tool|template|format|schema", re.IGNORECASE)


class Subject(msgspec.Struct, frozen=True):
    """What a target's verdicts are about. When it changes they start over, and raise no alert."""

    upstream: str
    model: str
    expect: str | None
    url_digest: str  # The URL itself may hold a key.


class TargetSettings(msgspec.Struct, frozen=True):
    target: Target
    subject: Subject
    digest: str  # It covers all that replicas must agree on. Their paths and secrets may differ.
    false_alarm_rate: float
    is_asked_like_reference: bool
    key: tuple[str, SecretSource]  # The upstream, and where the probes' key is kept.
    currency: str | None = None
    # Traffic is counted by upstream and model. Its probes may take a route that only some of that takes.
    has_own_route: bool = False

    def policy(self, expect: str | None, effort: str | None = None) -> Policy:
        """``effort`` is the one that probes ask for, if the target sets none."""
        target, body = self.target, str(self.target.body)
        return Policy(
            expect=expect,
            false_alarm_rate=self.false_alarm_rate,
            has_reference=target.reference is not None,
            model=target.model,
            api=str(target.api),
            aliases=target.aliases,
            reasoning_effort=target.reasoning_effort or effort,
            adds_input=bool(target.system_prompt_file or _INPUT_FIELDS.search(body)),
            sets_reasoning=sets_reasoning(target),
            is_asked_like_reference=self.is_asked_like_reference,
            follow_up_interval=float(target.follow_up.interval) if target.follow_up else None,
            checks_context=target.context_check is not None,
            follows_up_with_probe_key=bool(target.follow_up and target.follow_up.key == "probe"),
            price=target.price,
            currency=self.currency,
        )


def settings_of(config: Config) -> dict[str, TargetSettings]:
    routes = defaultdict(set)
    for each in config.targets:
        route = each.api, config.probe_key(each), "provider" in each.body
        routes[each.upstream, each.model].add(route)

    settings = {}
    for target in config.targets:
        url = config.upstreams[target.upstream].url
        subject = Subject(target.upstream, target.model, target.expect, _digest(url.encode()))
        digest = _digest(_encode((target, subject, config.false_alarms_per_year)))
        reference = config.target(target.reference or "")
        is_alike = reference is not None and _asking(reference) == _asking(target)
        rate, key = false_alarm_rate(config, target), (target.upstream, config.probe_key(target))
        has_own_route = "provider" in target.body or len(routes[target.upstream, target.model]) > 1
        settings[target.name] = TargetSettings(
            target, subject, digest, rate, is_alike, key, config.currency, has_own_route
        )
    return settings


def setup_digest(config: Config, target: Target, pool: ChallengePool, system_prompt: str | None) -> str:
    """A digest of all the settings that may shift the answers. Header values are left out, since keys rotate.

    A baseline lasts for as long as this digest stays the same. So a release that changed its form would reset
    every baseline.
    """
    reference = config.target(target.reference) if target.reference else None
    trusted = reference and (reference.upstream, _request_fields(reference, None))
    return _digest(
        _encode((_request_fields(target, system_prompt), sorted(target.headers), pool.digest, trusted))
    )


def _asking(target: Target) -> tuple[object, ...]:
    """The settings that bear on a probe's token counts."""
    fields = {
        name: value
        for name, value in target.body.items()
        if _INPUT_FIELDS.search(text := f"{name} {value}") or REASONING_FIELDS.search(text)
    }
    return target.reasoning_effort, ModelName.parse(target.model).mode, target.system_prompt_file, fields


def _request_fields(target: Target, system_prompt: str | None) -> dict[str, object]:
    names = ("api", "model", "stream", "reasoning_effort", "service_tier", "body")
    return {name: getattr(target, name) for name in names} | {"system_prompt": system_prompt}


def _encode(parts: Iterable[object]) -> bytes:
    def number_or_nothing(value: object) -> float | None:
        return float(value) if isinstance(value, float) else None

    return msgspec.json.encode(parts, order="sorted", enc_hook=number_or_nothing)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
