"""``servedby check``: one audit, now, with no proxy. It can stand in for the ``lmfpd`` command."""

import asyncio
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import typer
from msgspec.structs import replace

from servedby.bank.loader import load_tokenizer_bank
from servedby.check.judge import Judge
from servedby.check.recompute import SavedCheck
from servedby.check.report import Mode
from servedby.check.run import CheckPlan, run_check
from servedby.check.saved import LMFPD_ROUND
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
from servedby.errors import UserError
from servedby.files import os_errors
from servedby.fingerprint.challenges import Challenge, ChallengePool
from servedby.fingerprint.tokenizer import TokenizerBank
from servedby.probes.kinds.numbers import load_challenges
from servedby.probes.sender import load_system_prompt

app = typer.Typer()


@app.command(cls=flag.LmfpdCommand)
def check(
    base_url: where.BaseUrl = None,
    api_key: where.ApiKey = None,
    model: where.Model = None,
    api: where.ApiName = None,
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
    """Audit an endpoint once, now, with no proxy.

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

    if input_file is not None:
        saved = SavedCheck(input_file, strict=strict)
        has_tokenizer = saved.notes.tokenizer is not None
        if wants_tokenizer and not has_tokenizer:
            warn(f"{input_file} holds no tokenizer run, and --input sends no request")
        if context and saved.notes.context is None:
            warn(f"{input_file} holds no context check, and --input sends no request")

        bank = open_bank(*source)
        expected = expected_model(bank, expect) if expect else model or saved.request.expect
        judge = Judge(bank, replace(saved.request, expect=expected), saved.requested_rounds)
        results = CheckOutput(judge, output, as_json=as_json)

        saved.replay(judge, open_tokenizer_bank(has_tokenizer), results.show)
        raise typer.Exit(results.finish(with_tokenizer=has_tokenizer))

    target = choose_target(config, target_name)
    own_challenges = _own_challenges(challenges, count)
    targets_challenges = load_challenges(target.challenges) if target and target.challenges else ()
    targets_expect = target.expect if target and not model else None
    system_prompt = load_system_prompt(system_prompt_file)
    flags = ConnectionFlags(base_url, api_key, model, api, effort, service_tier, no_stream, headers or [])
    endpoint, settings = connect(flags, config, target)

    bank, tokenizers = open_bank(*source), open_tokenizer_bank(wants_tokenizer)
    plan = CheckPlan(
        endpoint=endpoint,
        settings=settings,
        challenges=own_challenges or ChallengePool(bank.wordings, targets_challenges),
        count=count,
        parallel=parallel or (target.parallel if target else LMFPD_ROUND),
        timeout=timeout,
        strict=strict,
        early_stop=target.early_stop if target else True,
        mode=mode,
        system_prompt=system_prompt,
        expect=expected_model(bank, expect) if expect else targets_expect,
        context_tokens=context,
    )
    judge = Judge(bank, plan.describe(), repeat)
    results = CheckOutput(judge, output, as_json=as_json)

    print_note(f"Checking {settings.model} at {judge.request.base_url or ''}")
    probe = TokenizerProbe(tokenizers, settings.model) if tokenizers else None
    running = run_check(
        plan, judge, tokenizer=probe, max_probes=max_probes, watch=watch, on_round=results.save_and_show
    )
    cancelled = asyncio.run(until_cancelled(running))

    code = results.finish(with_tokenizer=wants_tokenizer, tokenizer_error=probe.error if probe else None)
    raise typer.Exit(cancelled or code)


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
