"""One target's monitor, fed with simulated rounds an hour apart."""

import dataclasses
import functools

import msgspec
import numpy as np

from servedby.bank.reference import read_reference, reference_answers
from servedby.detectors import monitor
from servedby.detectors.base import Answer, Context, Policy, Want
from servedby.detectors.monitor import MonitorState
from servedby.fingerprint.discriminant.scorer import fit
from servedby.simulator.bank import PROMPTS, reference_file
from servedby.simulator.models import MODELS, TWINS, make_models

PRO, MINI, BASALT, DUNE = "sim-aurora-pro", "sim-aurora-mini", "sim-basalt-large", "sim-dune-max"
TWIN, OTHER_TWIN = TWINS

# Models of families that no test bank holds.
STRANGERS = {model.id: model for model in make_models(12, seed=7)[::4]}
STRANGER, OTHER_STRANGER, _ = STRANGERS

# One answer often mistakes the first of these for `PRO`. The second has its habits under a release's name.
NEAR_TWIN, RELEASE = "sim-aurora-plus", f"{PRO}-0915"
_NUDGED = MODELS[PRO].traits + 0.36 * np.random.default_rng(0).standard_normal(len(MODELS[PRO].traits))
KIN = {name: dataclasses.replace(MODELS[PRO], id=name, traits=_NUDGED) for name in (NEAR_TWIN, RELEASE)}

EVERY_MODEL = MODELS | STRANGERS | KIN

RATE = 1 / 8760  # For one answer.
HOUR = 3600


@functools.cache
def bank(*, without=(), adding=(), exchanging=()):
    """A scorer for the simulated models. `exchanging` names two whose answers it has the wrong way round."""
    models = [EVERY_MODEL[name] for name in (*MODELS, *adding) if name not in without]
    answers = reference_answers(read_reference(reference_file(models), "simulated"))

    named = {answer.model.id: answer.model for answer in answers}
    exchanged = dict(zip(exchanging, reversed(exchanging), strict=True))
    return fit(
        msgspec.structs.replace(answer, model=named[exchanged.get(answer.model.id, answer.model.id)])
        for answer in answers
    )


def generator(count, rng):
    return tuple(rng.integers(1, 356, count).tolist())


def counting(count, rng):
    return tuple(range(1, count + 1))


def written_by(model, count, seed=0):
    rng = np.random.default_rng(seed)
    return [EVERY_MODEL[model].answer(310, rng) for _ in range(count)]


class Timeline:
    allows_faults = False

    def __init__(self, expect=PRO, *, has_bank=True, seed=0, **policy):
        self.policy = Policy(expect, **{"false_alarm_rate": RATE, "setup": "first", **policy})
        self.scorer = bank() if has_bank else None
        self.entries = {}
        self.rng = np.random.default_rng(seed)
        self.state = MonitorState()
        self.now = 0
        self.steps = []

    @property
    def verdict(self):
        return self.state.verdict

    @property
    def alerts(self):
        return {alert.kind: alert.severity.value for alert in self.verdict.alerts}

    @property
    def wants_round(self):
        return Want.PROBE in self.steps[-1].wants

    @property
    def ever_paged(self):
        return any(step.state.verdict.severity == "page" for step in self.steps)

    def events(self, kind):
        return [event for step in self.steps for event in step.events if event.kind == kind]

    def serve(self, writers, rounds=1, *, reference=None, **claims):
        """`writers` is a model's id, a function like `counting`, or a list with one for each probe."""
        for _ in range(rounds):
            counts = self.rng.choice(range(292, 334), 3, replace=False)
            challenges = [(str(self.rng.choice(list(PROMPTS))), int(count)) for count in counts]
            trusted = self._answers(reference, challenges, {}) if reference else []
            self.observe(self._answers(writers, challenges, claims), trusted)
        return self

    def recover(self, model):
        """Two rounds on the schedule, and then those that the monitor asks for."""
        self.serve(model, 2)
        while self.wants_round:
            self.serve(model)
        return self

    def observe(self, answers, reference=()):
        self.now += HOUR
        return self._take(monitor.observe_round(self.state, answers, self.context, reference))

    def see(self, observation):
        return self._take(monitor.observe(self.state, observation, self.context))

    @property
    def context(self):
        return Context(self.now, 100 * len(self.steps), self.policy, self.scorer, self.entries)

    def accept(self, reason="planned", kind=None):
        kinds = monitor.covered_by_acceptance(self.verdict, kind)
        return self._take(monitor.accept(self.state, self.context, reason, kinds))

    def change_bank(self, scorer, **policy):
        self.scorer = scorer
        self.configure(**policy)
        return self._take(monitor.change_bank(self.state, self.context))

    def configure(self, **policy):
        self.policy = msgspec.structs.replace(self.policy, **policy)
        return self

    def _take(self, step):
        # Through JSON at every step, as in the proxy.
        self.state = msgspec.json.decode(msgspec.json.encode(step.state), type=MonitorState)
        assert self.state == step.state
        assert self.allows_faults or not step.errors
        self.steps.append(step)
        return self

    def _answers(self, writers, challenges, claims):
        writers = writers if isinstance(writers, list) else [writers] * len(challenges)
        return [
            Answer(self._write(writer, wording, count), wording, count, **claims)
            for writer, (wording, count) in zip(writers, challenges, strict=False)
        ]

    def _write(self, writer, wording, count):
        if callable(writer):
            return writer(count, self.rng)
        return EVERY_MODEL[writer].answer(count, self.rng, PROMPTS[wording].format(count=count))
