"""Sends one model's check, from its first request to its last. If cancelled, it keeps what had arrived."""

import asyncio
import random
from collections.abc import Callable
from contextlib import AbstractContextManager, AsyncExitStack, suppress
from functools import partial
from http import HTTPStatus

from msgspec.structs import replace

from servedby.bank.bank import Bank
from servedby.check import agent
from servedby.check.agent import AgentTest
from servedby.check.audit import Audit
from servedby.check.caps import cap_found
from servedby.check.discovery import find_api, lacks_route, may_be_wrong_api
from servedby.check.judge import Judge
from servedby.check.plan import CheckPlan
from servedby.check.report import CheckRound, ContextSample, Mode, Report
from servedby.check.rounds import LiveRound
from servedby.check.saved import LMFPD_ROUND
from servedby.check.scorecard import scorecard
from servedby.check.tokenizer import TokenizerProbe, count_input_tokens
from servedby.config.values import suggestion
from servedby.detectors.lost_context import lost_region
from servedby.dialects.base import Api
from servedby.dialects.table import DIALECTS
from servedby.errors import UserError
from servedby.fingerprint.identity import IdentityState
from servedby.probes.kinds.context import ContextProbe
from servedby.probes.result import OUTPUT_LIMIT, Outcome, ProbeResult
from servedby.probes.sender import Sender

MOST_EXTRA_ROUNDS = 2  # To settle a doubt.

Work = LiveRound | TokenizerProbe | AgentTest
# The context that it returns is entered for as long as the work is under way.
Watch = Callable[[Work], AbstractContextManager[object]]


class CheckRun:
    def __init__(self, plan: CheckPlan, bank: Bank, tokenizer: TokenizerProbe | None) -> None:
        self.plan = plan
        self.judge = Judge(bank, plan.describe(), plan.rounds)
        self.tokenizer = tokenizer
        self.hint = ""  # What to try, if the first round brought nothing.

        self._audit: Audit | None = None
        self._senders: dict[Mode, Sender] = {}
        self._stack = AsyncExitStack()
        self._refused: list[ProbeResult] = []  # The requests that were refused while we looked for the API.

    def report(self) -> Report:
        card = scorecard(self.judge, self._audit) if self._audit else None
        return replace(self.judge.report(), scorecard=card)

    async def run(self, watch: Watch, on_round: Callable[[CheckRound], None]) -> None:
        """A failed round does not stop the next."""
        judge = self.judge
        try:
            async with self._stack:
                while len(judge.rounds) < judge.requested_rounds:
                    await self._send_round(watch, on_round)
                    if len(judge.rounds) == judge.requested_rounds and self._needs_another_round():
                        self._add_whole_round()
            await self._run_other_tests(watch)
        except asyncio.CancelledError:
            judge.cancelled = True
            raise

    async def _send_round(self, watch: Watch, on_round: Callable[[CheckRound], None]) -> None:
        live = LiveRound(len(self.judge.rounds) + 1, self.plan.draw(), self.plan.modes)
        try:
            with watch(live):
                await (live.send(self._senders, self.plan.retries) if self._senders else self._find_api(live))
        finally:
            self.judge.request = self.plan.describe()
            if self.plan.has_scorecard:
                self._audit_round(live)
            sides = [live.answered(mode, strict=self.plan.strict) for mode in self.plan.modes]
            on_round(self.judge.add(*sides))

    def _audit_round(self, live: LiveRound) -> None:
        plan, judge = self.plan, self.judge
        first, *other_modes = plan.modes
        if self._audit is None:  # Only the first round has settled the API and the effort.
            expect = judge.resolution.model if judge.resolution else None
            self._audit = Audit(judge.bank, plan.settings_for(first), expect, plan.price, plan.currency)
            self._audit.others += self._refused
        self._audit.add_round(live.results(first))
        self._audit.others += live.results(*other_modes)

    async def _find_api(self, live: LiveRound) -> None:
        """The first round is the trial, so finding the API costs only requests that are refused."""
        given, tried = self.plan, {}

        async def send(api: Api, effort: str | None) -> ProbeResult:
            self._refused += live.results(*given.modes)
            settings = replace(
                given.settings, api=api, reasoning_effort=effort or given.settings.reasoning_effort
            )
            self.plan = replace(given, settings=settings)
            self._senders = {
                mode: await self._stack.enter_async_context(self.plan.sender(mode)) for mode in given.modes
            }
            await live.send(self._senders, given.retries, is_api_known=len(given.apis) == 1)
            tried[api, effort] = self.plan, self._senders, live.tries

            # Some relays refuse a request that has no system prompt, so either side may show the API.
            return min(
                live.results(*given.modes), key=lambda each: (not each.accepted, may_be_wrong_api(each))
            )

        found = await find_api(send, given.apis, given.banks_effort)
        self.plan, self._senders, live.tries = tried[found.api, found.effort]
        self.hint = await self._hint(found.result)

    async def _hint(self, result: ProbeResult) -> str:
        plan, model = self.plan, self.plan.settings.model
        if result.outcome is Outcome.UNAUTHORIZED:
            return "Check that the key is valid here and may use this model. Give it with no `Bearer`."
        if lacks_route(result):
            tried = ", ".join(DIALECTS[api].title for api in plan.apis)
            others = "Leave out --api to try the other APIs. " if len(plan.apis) == 1 else ""
            return (
                f"Nothing answers at {plan.endpoint.address} in {tried}. {others}"
                "Check the base URL: it is the part before /chat/completions, and often ends in /v1."
            )
        if result.status == HTTPStatus.NOT_FOUND:
            with suppress(UserError):
                listed = await self._senders[plan.modes[0]].list_models()
                if listed and model not in listed:
                    return f"The upstream lists no {model}; {suggestion(model, listed)}"
            return "Check the model's name against those that the provider lists for this key."
        return ""

    def _needs_another_round(self) -> bool:
        judge, plan = self.judge, self.plan
        may_be_mix = plan.tests_agents and judge.identity.is_watchful  # That is worth one more round.
        if len(judge.rounds) >= plan.rounds + MOST_EXTRA_ROUNDS + may_be_mix:
            return False

        # Any check repeats an odd round that it stopped early, since those answers may be drafts.
        state, last = judge.identity.state, judge.rounds[-1]
        fits = last.is_ranked and state in (IdentityState.MATCH, IdentityState.UNLISTED)
        agrees = last.comparison is None or last.comparison.agree
        if last.may_hold_drafts and not (fits and agrees):
            return True

        # A scorecard for agents also pays to settle a doubt.
        is_open = may_be_mix or state is IdentityState.UNDECIDED or (self._audit and self._audit.wants_probes)
        return bool(plan.tests_agents and is_open and last.analysis)

    def _add_whole_round(self) -> None:
        self.judge.requested_rounds += 1
        for sender in self._senders.values():
            sender.limits = replace(sender.limits, early_stop=False)
            # Nothing else would end a list that never ends.
            sender.settings = replace(sender.settings, output_limit=OUTPUT_LIMIT)

    async def _run_other_tests(self, watch: Watch) -> None:
        plan, audit = self.plan, self._audit
        is_away = plan.tests_agents and (audit is None or all(map(may_be_wrong_api, audit.probes)))
        # A reply that a hidden limit has cut would pass for a lost region of the prompt.
        if plan.context_tokens and not is_away and not (audit and cap_found(audit)):
            await _check_context(plan, self.judge, plan.context_tokens, audit.others if audit else [])

        if plan.tests_agents and audit and not is_away:
            asked_for = plan.rounds * plan.count * len(plan.modes)
            most = agent.MOST_REQUESTS + max(asked_for - agent.ROUNDS * LMFPD_ROUND, 0)
            async with replace(plan, early_stop=False).sender(plan.modes[0]) as sender:
                test = AgentTest(sender, audit, most)
                with watch(test):
                    await test.run()

        if probe := self.tokenizer:
            async with plan.sender(Mode.RAW) as sender:
                try:
                    with watch(probe):
                        await probe.run(partial(count_input_tokens, sender), plan.max_probes)
                finally:
                    self.judge.tokenizer, self.judge.tokenizer_result = probe.record, probe.result


async def _check_context(plan: CheckPlan, judge: Judge, tokens: int, sent: list[ProbeResult]) -> None:
    """A check that loses a region is sent once more, with new facts, to see whether it loses the same."""
    async with plan.sender(plan.mode) as sender:
        for _ in range(2):
            [result] = await sender.send([ContextProbe(tokens, random.Random())])
            sent.append(result)
            error = None if result.accepted else result.detail
            judge.add_context_check(tokens, ContextSample(result.recalled, result.usage.input_tokens, error))
            if not lost_region(result.recalled):
                return
