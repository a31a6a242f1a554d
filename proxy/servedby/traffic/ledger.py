"""What traffic has shown since start-up. It lives in memory, is bounded, and holds no key or prompt."""

import time

import msgspec
import yaml

from servedby.config.schema import Config
from servedby.dialects.base import Api
from servedby.totals import Totals
from servedby.traffic.outcomes import RequestOutcome
from servedby.traffic.tally import OTHER_MODELS, Tally
from servedby.units import DAY

# For each upstream, apart from its targets' models, which are always named.
MOST_MODELS = 100
LONGEST_MODEL = 100

FOREIGN_KEY_SECONDS = DAY  # How long the warning outlasts the last request with another key.


class Unaudited(msgspec.Struct, frozen=True):
    """A model that carries traffic and has no target."""

    upstream: str
    model: str
    api: Api
    requests: int

    @property
    def configuration(self) -> str:
        """The lines that would audit it, to go under ``targets:``."""
        target = {"upstream": self.upstream, "model": self.model, "api": self.api.value}
        return yaml.safe_dump([target], sort_keys=False)


class Ledger:
    def __init__(self, config: Config) -> None:
        self.in_flight = 0
        self._tallies: dict[str, dict[str, Tally]] = {}
        self._foreign_key_at: dict[str, float] = {}
        self.reconfigure(config)

    def reconfigure(self, config: Config) -> None:
        self._audited: dict[str, set[str]] = {upstream: set() for upstream in config.upstreams}
        self._foreign_key_at.clear()  # The probes' key may be another now.
        self._tallies = {
            upstream: {model: tally for model, tally in tallies.items() if tally.requests.total()}
            for upstream, tallies in self._tallies.items()
            if upstream in config.upstreams or not upstream
        }

        for tally in self.tallies().values():
            tally.price = None

        # A target's series exist from the start, so that a rate over them sees the first failure.
        for target in config.targets:
            self._audited[target.upstream].add(target.model)
            tally = self.tally(target.upstream, target.model, accepted=False)
            tally.price = tally.price or target.price
            tally.requests.update({(target.api, outcome): 0 for outcome in RequestOutcome})

    def tally(self, upstream: str, model: str, *, accepted: bool) -> Tally:
        """Where to count a request. A name from an app becomes a label only once an upstream accepts it."""
        tallies = self._tallies.setdefault(upstream, {})
        if model not in tallies:
            audited = self._audited.get(upstream, set())
            if model and model not in audited:
                has_room = len(tallies) - len(audited) < MOST_MODELS
                if not (accepted and has_room and len(model) <= LONGEST_MODEL and model.isprintable()):
                    model = OTHER_MODELS
            if model not in tallies:
                tallies[model] = Tally()
        return tallies[model]

    def tallies(self) -> dict[tuple[str, str], Tally]:
        """By upstream and model. Either is empty for requests that named none."""
        return {
            (upstream, model): tally
            for upstream, tallies in self._tallies.copy().items()
            for model, tally in tallies.copy().items()
        }

    def take_totals(self) -> dict[tuple[str, str], Totals]:
        """Requests and tokens since the last call, for each named model that had any."""
        totals = {key: tally.take_totals() for key, tally in self.tallies().items() if _is_named(key[1])}
        return {key: total for key, total in totals.items() if total is not None}

    def unaudited(self) -> list[Unaudited]:
        """The busiest first. Models that can't be probed, such as those for embeddings, are left out."""
        found = []
        for (upstream, model), tally in self.tallies().items():
            served = {api: tally.requests[api, RequestOutcome.OK] for api in Api}
            if _is_named(model) and model not in self._audited.get(upstream, ()) and any(served.values()):
                found.append(
                    Unaudited(upstream, model, max(Api, key=served.__getitem__), sum(served.values()))
                )
        return sorted(found, key=lambda unaudited: unaudited.requests, reverse=True)

    def note_foreign_key(self, upstream: str) -> None:
        self._foreign_key_at[upstream] = time.monotonic()

    def foreign_key_upstreams(self) -> list[str]:
        """Where apps lately used a key other than the probes', so that they may be served differently."""
        since = time.monotonic() - FOREIGN_KEY_SECONDS
        return sorted(upstream for upstream, at in self._foreign_key_at.copy().items() if at > since)


def _is_named(model: str) -> bool:
    return model not in ("", OTHER_MODELS)
