"""What the jobs are going to cost, said before any of it is spent."""

from collections.abc import Iterator, Mapping

import msgspec

from servedby.audit.budget import ProbeSize, by_unit, cap_without_room, exceeded_cap, probe_cost
from servedby.audit.costs import Sizes, describe, probe_sizes
from servedby.audit.jobs.base import Plan
from servedby.audit.jobs.table import JOBS
from servedby.audit.settings import Subject, settings_of
from servedby.bank.bank import BankIndex
from servedby.config.schema import Budget, Config, Target
from servedby.store import targets
from servedby.store.spending import Spend
from servedby.store.sqlite import SqliteFile
from servedby.units import DAY

DAYS_A_MONTH = 30


class _Measured(msgspec.Struct):
    """The part of a stored status that is read here. It is the same in databases of every version."""

    subject: Subject | None = None
    probe_size: ProbeSize = ProbeSize()


class Forecast(msgspec.Struct, frozen=True):
    summary: str
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # Each target's part, where its figure comes from, and what it includes.


def forecast(
    config: Config, bank: BankIndex | None = None, history: Mapping[str, ProbeSize] | None = None
) -> Forecast:
    """``history`` has the measured size of the probes of targets that have been audited, by their names."""
    if not config.targets:
        return Forecast("No targets: traffic is forwarded, and nothing is probed or spent.")

    sizes, days, notes = {}, [], []
    for target in config.targets:
        sizes[target.name], basis = probe_sizes(target, bank, (history or {}).get(target.name))
        days.append([_per_day(target, size) for size in sizes[target.name]])
        month = describe([day * DAYS_A_MONTH for day in days[-1]], config.currency)
        notes.append(f"{target.name}: {month}, {basis}.{''.join(_includes(target))}")

    months = [_capped(sum(end, Spend()), config.budget) * DAYS_A_MONTH for end in zip(*days, strict=True)]
    summary = f"Expected monthly cost: {describe(months, config.currency)}"
    if months[0].cost and not all(target.price for target in config.targets):
        summary += " for the targets that have prices"
    if any(least != most for least, most in sizes.values()):
        summary += ", depending on how long the models reason"
    return Forecast(f"{summary}.", tuple(_warnings(config, sizes)), tuple(notes))


def measured_sizes(config: Config) -> dict[str, ProbeSize]:
    """The history for ``forecast``. Only a local database is read, since no other machine is contacted."""
    rows = (
        None if config.database else SqliteFile(config.data_dir).peek(lambda db: targets.read_others(db, ()))
    )
    settings = settings_of(config)
    stored = {
        name: msgspec.json.decode(text, type=_Measured) for name, text in rows or () if name in settings
    }
    return {name: each.probe_size for name, each in stored.items() if each.subject == settings[name].subject}


def _plans(target: Target) -> list[Plan]:
    return [plan for job in JOBS if (plan := job.plan(target))]


def _run_cost(target: Target, plan: Plan, size: ProbeSize) -> Spend:
    return probe_cost(target, size.input_tokens + plan.input_tokens, size.output_tokens, plan.cached_tokens)


def _per_day(target: Target, size: ProbeSize) -> Spend:
    needs = (_run_cost(target, plan, size) * (plan.probes * DAY / plan.interval) for plan in _plans(target))
    return _capped(sum(needs, Spend()), target.budget)


def _includes(target: Target) -> Iterator[str]:
    for plan in _plans(target):
        if plan.note:
            a_day = min(DAY / plan.interval, target.budget.probes_per_day or DAY / plan.interval)
            yield f" This includes {DAYS_A_MONTH * a_day:,.0f} {plan.note}."


def _warnings(config: Config, sizes: Mapping[str, Sizes]) -> Iterator[str]:
    needs = {
        target.name: _run_cost(target, Plan(target.interval), sizes[target.name][0]) * (DAY / target.interval)
        for target in config.targets
    }
    for owner, budget, need in (
        *((f"target {target.name}", target.budget, needs[target.name]) for target in config.targets),
        ("all targets together", config.budget, sum(needs.values(), Spend())),
    ):
        if cap := exceeded_cap(budget, need):
            yield (
                f"The schedule alone exceeds {cap} for {owner}, so probing will stop for part of each day. "
                "Lengthen the interval or raise the budget."
            )

    for target in config.targets:
        for plan in _plans(target):
            cost = _run_cost(target, plan, sizes[target.name][0])
            caps = (
                cap_without_room(each, needs[target.name], cost) for each in (target.budget, config.budget)
            )
            if plan.note and (cap := next(filter(None, caps), None)):
                yield f"For {target.name}, {plan.note} do not fit in {cap}. Shorten them or raise that."


def _capped(need: Spend, budget: Budget) -> Spend:
    return need * min([1, *(cap / amount for _, cap, amount in by_unit(budget, need) if cap and amount)])
