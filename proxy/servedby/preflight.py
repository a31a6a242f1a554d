"""Checks what a configuration points at: keys, files, URLs. A mistake shows now, not at the first round."""

import contextlib
import re
import ssl
import stat
from collections.abc import Iterator

from yarl import URL

from servedby.alerts.notify import service_name
from servedby.bank.bank import BankIndex
from servedby.bank.loader import check_source
from servedby.config.loading import errors_in
from servedby.config.schema import Config, Target, Upstream
from servedby.conversations.counting import load_tokenizer
from servedby.dialects.request import check_extra_body
from servedby.errors import UserError
from servedby.probes.kinds.numbers import load_challenges
from servedby.probes.sender import load_system_prompt
from servedby.secret import Secret, SecretSource
from servedby.store.postgres import PostgresServer
from servedby.store.sqlite import SqliteFile


def check(config: Config, origin: str) -> None:
    """Raise UserError at the first mistake. No other machine is contacted."""
    with errors_in(config, origin):
        probed = {target.upstream for target in config.targets if not target.has_key}
        for name, upstream in config.upstreams.items():
            _check_upstream(f"upstreams.{name}", upstream, is_probed=name in probed)
        for index, target in enumerate(config.targets):
            _check_target(f"targets[{index}]", target)
        for index, notifier in enumerate(config.notify):
            with _errors_about(f"notify[{index}]"):
                service_name(notifier)

        _check_secret("admin.token", config.admin.token)
        if config.blind is not None:
            _check_secret("blind.token", config.blind.token)
        _check_secret_url("heartbeat_url", config.heartbeat_url)

        with _errors_about("bank.source"):
            check_source(config.bank)
        _check_storage(config)


def check_expectations(config: Config, bank: BankIndex, origin: str) -> None:
    """Not for `serve`, whose bank may change while it runs, and which must forward traffic regardless."""
    with errors_in(config, origin):
        for index, target in enumerate(config.targets):
            if target.expect and (resolution := bank.expectation(target)).model is None:
                cause = f"the bank has no one model named {target.expect!r}"
                advice = resolution.hint or "`servedby bank info` lists its models"
                raise UserError(f"targets[{index}].expect: {cause}; {advice}")


def _check_target(key: str, target: Target) -> None:
    _check_secret(f"{key}.api_key", target.key)
    for index, named in enumerate(target.failover_keys):
        _check_secret(f"{key}.failover_keys[{index}].api_key", named.key)
    with _errors_about(f"{key}.body"):
        check_extra_body(target.body)
    with _errors_about(f"{key}.system_prompt_file"):
        load_system_prompt(target.system_prompt_file)
    if target.challenges is not None:
        with _errors_about(f"{key}.challenges"):
            load_challenges(target.challenges)
    if target.tokenizer is not None:
        with _errors_about(f"{key}.tokenizer"):
            load_tokenizer(target.tokenizer)


def _check_upstream(key: str, upstream: Upstream, *, is_probed: bool) -> None:
    if is_probed:
        _check_secret(f"{key}.api_key", upstream.key)
    _check_secret_url(f"{key}.proxy", upstream.proxy)

    if upstream.ca_file is not None:
        try:
            ssl.create_default_context(cafile=upstream.ca_file)
        except OSError as error:
            cause = "holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
            raise UserError(f"{key}.ca_file: {upstream.ca_file}: {cause}") from None


def _check_secret(key: str, source: SecretSource) -> None:
    with _errors_about(f"{key}_file" if source.file else f"{key}_env"):
        source.read()


def _check_secret_url(key: str, url: Secret | None) -> None:
    if url is None:
        return

    with contextlib.suppress(ValueError):  # Its message would quote the URL.
        parsed = URL(url.reveal())
        if re.fullmatch(r"https?://\S+", url.reveal()) and (parsed.raw_host or "").encode("idna"):
            return
    raise UserError(f"{key}: not an http or https URL")


def _check_storage(config: Config) -> None:
    with _errors_about("data_dir"), contextlib.suppress(FileNotFoundError):
        if not stat.S_ISDIR(config.data_dir.stat().st_mode):
            raise UserError(f"{config.data_dir} is a file, not a folder")

    with _errors_about("database"):
        if config.database is None:
            SqliteFile(config.data_dir).check_version()
        else:
            PostgresServer(config.database)


@contextlib.contextmanager
def _errors_about(key: str) -> Iterator[None]:
    try:
        yield
    except (UserError, ValueError) as error:
        raise UserError(f"{key}: {error}") from None
    except OSError as error:
        raise UserError(f"{key}: {error.filename}: {error.strerror}") from None
