"""``servedby bank enroll``: add a model to the bank from an endpoint that the operator trusts."""

import asyncio
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from msgspec.structs import replace
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from servedby.audit.budget import expected_cost
from servedby.audit.costs import REASONED_PROBE, TERSE_PROBE, describe
from servedby.bank.bank import Bank
from servedby.bank.loader import check_source
from servedby.bank.names import Resolution
from servedby.bank.reference import BatchModel
from servedby.cli.bank.enrolment import Enrolment
from servedby.cli.shared import connection_options as where
from servedby.cli.shared.bank import BankOption, DataDirOption, choose_bank, open_bank
from servedby.cli.shared.connection import ConnectionFlags, choose_target, connect
from servedby.cli.shared.terminal import err, out, print_note, print_result, warn
from servedby.config.loading import load_config
from servedby.config.schema import MOST_PARALLEL, BankSettings, Target
from servedby.errors import UserError
from servedby.probes.result import Limits
from servedby.probes.sender import Sender, load_system_prompt

# The published bank has about 36 answers a model. With fewer than 12, little is left to hold out.
USUAL_ANSWERS, FEWEST_ANSWERS, MOST_ANSWERS = 30, 12, 120


def enroll(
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
    system_prompt_file: where.SystemPromptFile = None,
    bank_id: Annotated[
        str | None,
        typer.Option("--id", show_default="from the model's name", help="The model's id in the bank."),
    ] = None,
    family: Annotated[
        str | None, typer.Option(show_default="from the id", help="A new model's family.")
    ] = None,
    answers: Annotated[
        int, typer.Option(min=FEWEST_ANSWERS, max=MOST_ANSWERS, help="How many answers to collect.")
    ] = USUAL_ANSWERS,
    source: BankOption = None,
    data_dir: DataDirOption = None,
    yes: Annotated[bool, typer.Option("-y", "--yes", help="Do not ask before spending.")] = False,
) -> None:
    """Add a model to the bank, from an endpoint that you trust. Run it again to resume."""
    config = load_config(config_file) if config_file else None
    target = choose_target(config, target_name)
    flags = ConnectionFlags(base_url, api_key, model, api, effort, service_tier, no_stream, headers or [])
    endpoint, request = connect(flags, config, target)
    system_prompt = load_system_prompt(system_prompt_file) or request.system_prompt
    limits = Limits.for_target(target) if target else Limits(parallel=MOST_PARALLEL)
    sender = Sender(endpoint, replace(request, system_prompt=system_prompt), limits)

    settings, folder = choose_bank(config, source, data_dir)
    bank = _bank_if_any(settings, folder)
    expect = target.expect if target and not model else None
    identity = _identity(bank, bank_id or _default_id(bank, sender.settings.model, expect), family)
    enrolment = Enrolment(sender, identity, answers, bank.wordings if bank else (), folder)

    priced = target or Target(model=request.model)
    costs = [expected_cost(priced, size) * enrolment.missing for size in (TERSE_PROBE, REASONED_PROBE)]
    _print_plan(enrolment, identity, bank, describe(costs, config.currency if config else None))
    if enrolment.missing and not yes:
        typer.confirm("Send them?", abort=True, err=True)

    try:
        path = asyncio.run(_collect(enrolment, sender))
    except KeyboardInterrupt:
        err.print(f"Stopped with {enrolment.collected} answers saved. Run the same command to resume.")
        raise typer.Exit(130) from None

    print_result(f"Enrolled {identity.id} with {enrolment.collected} answers: {path}")
    out.print("A proxy on this data folder picks it up within a minute. Delete the file to undo it.")


def _bank_if_any(settings: BankSettings, data_dir: Path) -> Bank | None:
    """The bank gives the wordings and the names. A batch can be collected without them too."""
    check_source(settings)
    try:
        bank = open_bank(settings, data_dir)
    except UserError as error:
        warn(f"going on with the built-in wordings, because there is no bank: {error}")
        return None

    if bank.scorer.name != "discriminant":
        warn(f"the batch will not be used while the scorer is {bank.scorer.name}; it needs the discriminant")
    return bank


def _default_id(bank: Bank | None, model: str, expect: str | None) -> str:
    resolution = Resolution(None)
    if bank:
        resolution = bank.resolve_expected(expect) if expect else bank.resolve(model)

    name = expect or model
    if resolution.is_ambiguous:
        raise UserError(
            f"{name!r} could be {' or '.join(resolution.candidates)}; say which, or a new one, with --id"
        )
    return resolution.model or name.rpartition("/")[2]


def _identity(bank: Bank | None, bank_id: str, family: str | None) -> BatchModel:
    models = bank.scorer.models if bank else ()
    known = next((model for model in models if model.id == bank_id), None)
    if known and family not in (None, known.family):
        raise UserError(f"--family: the bank already has {bank_id}, in the family {known.family}")

    names = {model.family: model.family_name for model in models}
    prefixes = [name for name in names if bank_id.lower().startswith(f"{name}-")]
    family = known.family if known else family or max(prefixes, key=len, default=bank_id)
    try:
        return msgspec.convert(
            {"id": bank_id, "family": family, "family_name": names.get(family, family)}, BatchModel
        )
    except (msgspec.ValidationError, UnicodeError):
        raise UserError("--id and --family must each be 1 to 200 printable characters") from None


def _print_plan(enrolment: Enrolment, model: BatchModel, bank: Bank | None, cost: str) -> None:
    role = "more answers for" if bank and model.id in bank.entries else "a new model,"
    lines = [f"Enrolling {role} {model.id}, in the family {model.family}."]
    if enrolment.collected:
        lines.append(f"Resuming: {enrolment.collected} answers are already saved.")

    lines.append(f"Estimated cost: {cost}, depending on how long the model reasons.")
    lines.append(f"Up to {enrolment.spare} more probes replace any that fail. No budget is charged.")

    print_note("\n".join(lines))


async def _collect(enrolment: Enrolment, sender: Sender) -> Path:
    columns = TextColumn("Collecting answers"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=err) as progress:
        total = enrolment.collected + enrolment.missing
        task = progress.add_task("", total=total, completed=enrolment.collected)

        def on_result(failure: str | None) -> None:
            progress.update(task, completed=enrolment.collected)
            if failure:
                warn(f"a probe failed: {failure}")

        async with sender:
            return await enrolment.collect(on_result)
