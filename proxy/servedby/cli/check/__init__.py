"""``servedby check``: one audit, now, with no proxy. It can stand in for the ``lmfpd`` command."""

import asyncio
import os
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import typer
from msgspec.structs import replace

from servedby.audit.costs import describe
from servedby.bank.bank import Bank
from servedby.bank.loader import load_tokenizer_bank
from servedby.check.agent import CONTEXT_TOKENS, MOST_REQUESTS, ROUNDS
from servedby.check.discovery import agents_first
from servedby.check.judge import Judge
from servedby.check.plan import CheckPlan
from servedby.check.recompute import SavedCheck
from servedby.check.report import Mode
from servedby.check.run import CheckRun
from servedby.check.saved import LMFPD_ROUND, load_each_model
from servedby.check.scorecard import rescored
from servedby.check.tokenizer import DEFAULT_MAX_PROBES, TokenizerProbe
from servedby.cli.check import options as flag
from servedby.cli.check.progress import exit_code_for, until_cancelled, watch
from servedby.cli.check.view import CheckOutput
from servedby.cli.shared import connection_options as where
from servedby.cli.shared.bank import (
    BankOption,
    DataDirOption,
    ScorerOption,
    choose_bank,
    expected_model,
    open_bank,
)
from servedby.cli.shared.connection import ConnectionFlags, choose_target, connect
from servedby.cli.shared.options import JsonOption
from servedby.cli.shared.terminal import print_note, warn
from servedby.config.loading import load_config
from servedby.config.schema import Target
from servedby.dialects.base import Api, is_chosen
from servedby.dialects.table import DIALECTS, dialect_of_path
from servedby.errors import UserError
from servedby.files import os_errors
from servedby.fingerprint.challenges import Challenge, ChallengePool
from servedby.fingerprint.tokenizer import TokenizerBank
from servedby.probes.kinds.numbers import load_challenges
from servedby.probes.sender import load_system_prompt
from servedby.store.spending import Spend

app = typer.Typer()


@app.command(cls=flag.LmfpdCommand)
def check(
    base_url: where.BaseUrl = None,
    api_key: where.ApiKey = None,
    models: flag.Models = None,
    api: flag.ApiName = None,
    headers: where.Headers = None,
    config_file: where.ConfigFile = None,
    target_name: where.TargetName = None,
    effort: where.Effort = None,
    service_tier: where.Tier = None,
    no_stream: where.NoStream = False,
    timeout: flag.Timeout = flag.DEFAULT_TIMEOUT,
    count: flag.Count = LMFPD_ROUND,
    parallel: flag.Parallel = None,
    repeat: flag.Repeat = 1,
    retries: flag.Retries = 1,
    agent: flag.Agent = False,
    strict: flag.Strict = False,
    challenges: flag.Challenges = None,
    mode: flag.ModeChoice = Mode.RAW,
    system_prompt_file: where.SystemPromptFile = None,
    context: flag.ContextTokens = None,
    tokenizer: flag.Tokenizer = False,
    max_probes: flag.MaxProbes = DEFAULT_MAX_PROBES,
    tokenizer_bank: flag.TokenizerBankFile = None,
    expect: flag.Expect = None,
    bank_source: BankOption = None,
    scorer: ScorerOption = None,
    data_dir: DataDirOption = None,
    input_file: flag.Input = None,
    output: flag.Output = None,
    as_json: JsonOption = False,
    no_update_check: flag.NoUpdateCheck = False,
) -> None:
    """Audit an endpoint once, now, with no proxy. Before you buy, add `--agent --output card.html`.

    Exits 0 if every round was ranked, 1 on bad input or an unscored round, 130 if cancelled, 143 on SIGTERM.
    """
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(exit_code_for(number)))
    _check_flags(timeout, count, strict, mode, system_prompt_file)
    _check_output(output, inputs=[input_file, challenges, system_prompt_file, config_file, tokenizer_bank])

    config = load_config(config_file) if config_file else None
    source = choose_bank(config, bank_source, data_dir, scorer)
    wants_tokenizer = tokenizer or tokenizer_bank is not None

    def open_tokenizer_bank(wanted: bool) -> TokenizerBank | None:
        return asyncio.run(load_tokenizer_bank(*source, tokenizer_bank)) if wanted else None

    names = _model_names(models or [])
    if input_file is not None:
        if agent:
            warn("--input sends no request, so --agent tests nothing new")
        results = CheckOutput(output, as_json=as_json)
        wanted = _Wanted(expect, names, strict, wants_tokenizer, bool(context))
        _recompute(input_file, wanted, open_bank(*source), open_tokenizer_bank, results)
        raise typer.Exit(results.finish())

    target = choose_target(config, target_name)
    own_challenges = _own_challenges(challenges, count)
    targets_challenges = load_challenges(target.challenges) if target and target.challenges else ()
    of_target = target if not names else None  # What the target says of its own model.
    system_prompt = load_system_prompt(system_prompt_file)

    names = names or _model_names([] if target else [os.environ.get("MODEL", "")])
    if expect and len(names) > 1:
        raise UserError("--expect names one model, so it can't go with several")
    connections = [
        connect(
            ConnectionFlags(base_url, api_key, name, api, effort, service_tier, no_stream, headers or []),
            config,
            target,
        )
        for name in names or [""]
    ]

    bank, tokenizers = open_bank(*source), open_tokenizer_bank(wants_tokenizer)
    expected = expected_model(bank, expect) if expect else of_target.expect if of_target else None
    results, checks = CheckOutput(output, as_json=as_json, is_batch=len(names) > 1), []
    for endpoint, settings in connections:
        is_api_known = api is not None or target or dialect_of_path(urlsplit(endpoint.url).path)
        apis = sorted(Api, key=lambda each: each is not settings.api)
        if is_api_known:
            apis = [settings.api]
        elif agent:
            apis = agents_first(settings.model, apis)
        usual = bank.probe_effort(Target(model=settings.model, expect=expected, body=settings.body))
        # A bare check sends what lmfpd sends. A target or a scorecard is probed as `serve` would probe it.
        takes_banks_effort = (agent or target or results.is_page) and not settings.reasoning_effort
        plan = CheckPlan(
            endpoint=endpoint,
            settings=settings,
            apis=tuple(apis),
            banks_effort=usual if takes_banks_effort and is_chosen(usual) else None,
            challenges=own_challenges or ChallengePool(bank.wordings, targets_challenges),
            rounds=max(repeat, ROUNDS) if agent and mode is not Mode.BOTH else repeat,
            count=count,
            parallel=parallel or (target.parallel if target else LMFPD_ROUND),
            retries=retries,
            timeout=timeout,
            strict=strict,
            early_stop=target.early_stop if target else True,
            mode=mode,
            system_prompt=system_prompt,
            expect=expected,
            context_tokens=context or (CONTEXT_TOKENS if agent else None),
            max_probes=max_probes,
            tests_agents=agent,
            has_scorecard=agent or results.is_page,
            price=of_target.price if of_target else None,
            currency=config.currency if config else None,
        )
        checks.append(
            CheckRun(plan, bank, TokenizerProbe(tokenizers, settings.model) if tokenizers else None)
        )

    _print_cost([each.plan for each in checks], bank)
    cancelled = asyncio.run(until_cancelled(_run(checks, results, with_tokenizer=wants_tokenizer)))
    code = results.finish()
    raise typer.Exit(cancelled or code)


def _model_names(given: Sequence[str]) -> list[str]:
    names = [name.strip() for each in given for name in each.split(",")]
    if any(given) and not any(names):
        raise UserError("give the model with --model (-m) or MODEL")
    return list(dict.fromkeys(filter(None, names)))


def _print_cost(plans: Sequence[CheckPlan], bank: Bank) -> None:
    ends = zip(*(plan.likely_cost(bank) for plan in plans), strict=True)
    cost = describe([sum(end, Spend()) for end in ends], plans[0].currency).replace("probe", "request", 1)
    if plans[0].tests_agents:
        cost += f", mostly read from a cache. A doubt adds requests, up to {MOST_REQUESTS} for a model"
    print_note(f"Estimated cost: {cost}.")


async def _run(checks: Sequence[CheckRun], results: CheckOutput, *, with_tokenizer: bool) -> None:
    for each in checks:
        print_note(f"Checking {each.plan.settings.model} at {each.plan.endpoint.address}")
        results.begin(each.judge, each.report)
        try:
            await each.run(watch, results.save_and_show)
        finally:
            if each.hint:
                warn(each.hint)
            elif each.plan.settings.api is not each.plan.apis[0]:
                api = each.plan.settings.api
                print_note(f"The API is {DIALECTS[api].title}. Next time, `-a {api}` saves the search.")
            error = each.tokenizer.error if each.tokenizer else None
            results.end(with_tokenizer=with_tokenizer, tokenizer_error=error)


class _Wanted(NamedTuple):
    """The flags that bear on saved answers."""

    expect: str | None
    models: Sequence[str]
    strict: bool
    tokenizer: bool
    context: bool


def _recompute(
    path: Path,
    wanted: _Wanted,
    bank: Bank,
    open_tokenizer_bank: Callable[[bool], TokenizerBank | None],
    results: CheckOutput,
) -> None:
    checks = [SavedCheck(each, str(path), strict=wanted.strict) for each in load_each_model(path)]
    results.is_batch = len(checks) > 1
    if len(wanted.models) > 1 or (results.is_batch and (wanted.expect or wanted.models)):
        raise UserError("with --input, --model and --expect name one model, for one model's answers")
    expected = expected_model(bank, wanted.expect) if wanted.expect else next(iter(wanted.models), None)

    for saved in checks:
        has_tokenizer = saved.notes.tokenizer is not None
        if wanted.tokenizer and not has_tokenizer:
            warn(f"{path} holds no tokenizer run, and --input sends no request")
        if wanted.context and saved.notes.context is None:
            warn(f"{path} holds no context check, and --input sends no request")

        request = replace(saved.request, expect=expected or saved.request.expect)
        judge = Judge(bank, request, saved.requested_rounds)
        card = saved.notes.scorecard
        results.begin(judge, partial(rescored, judge, card) if card or results.is_page else judge.report)
        saved.replay(judge, open_tokenizer_bank(has_tokenizer), results.show)
        results.end(with_tokenizer=has_tokenizer)


def _check_flags(
    timeout: float, count: int, strict: bool, mode: Mode, system_prompt_file: Path | None
) -> None:
    if not 0 <= timeout <= flag.LONGEST_TIMEOUT:
        raise UserError(f"--timeout: give 0 for no limit, or up to {flag.LONGEST_TIMEOUT} seconds")
    if strict and count != LMFPD_ROUND:
        raise UserError(f"--strict needs --count {LMFPD_ROUND}")
    if mode is not Mode.RAW and system_prompt_file is None:
        raise UserError(f"--mode {mode} needs --system-prompt-file")
    if mode is Mode.RAW and system_prompt_file is not None:
        raise UserError("--system-prompt-file needs --mode app or --mode both")


def _check_output(output: Path | None, inputs: Sequence[Path | None]) -> None:
    """Before any probe is paid for."""
    if output is None:
        return

    with os_errors(f"--output: {output}"):
        if output.exists() and not output.is_file():
            raise UserError(f"--output: {output} is not a file; --json prints the report")
        if any(path.resolve() == output.resolve() for path in inputs if path):
            raise UserError(f"--output: {output} is also an input, and would be overwritten")
        folder = next(parent for parent in output.absolute().parents if parent.exists())

    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UserError(f"--output: cannot write in {folder}")


def _own_challenges(path: Path | None, count: int) -> tuple[Challenge, ...]:
    challenges = load_challenges(path) if path else ()
    if path and len(challenges) != count:
        raise UserError(f"{path}: holds {len(challenges)} challenges, but --count is {count}")
    return challenges
