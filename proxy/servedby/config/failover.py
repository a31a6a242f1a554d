"""Checks that each target that fails over has a spare that could take its requests."""

from servedby.config.schema import Config, OnMismatch, Target
from servedby.config.values import suggestion
from servedby.errors import UserError
from servedby.secret import SecretSource


def check_failover(config: Config) -> None:
    for index, target in enumerate(config.targets):
        key = f"targets[{index}]"
        if target.on_mismatch is OnMismatch.FAILOVER:
            _check_spare(config, target, key)
            _check_keys(config, target, key)
        elif target.failover is not None and f"{key}.failover" not in config.defaults:
            raise UserError(f"{key}.failover: has no effect without `on_mismatch: failover`")


def failover_warnings(config: Config) -> list[str]:
    """These are not errors, because we don't know which API and which keys apps use."""
    warnings = []
    for target in config.targets:
        spare = config.spare_of(target)
        if spare and spare.api is not target.api:
            warnings.append(
                f"{target.name} is probed with `api: {target.api}`, but only {spare.api} requests can fail "
                f"over to {spare.name}; the others will be refused"
            )
        if spare and _has_key(config, spare) and not target.failover_keys:
            warnings.append(
                f"only apps that use the probe key of {target.name} can fail over to {spare.name}; if they "
                "have keys of their own, name those in `failover_keys`"
            )
    return warnings


def _has_key(config: Config, target: Target) -> bool:
    return config.probe_key(target) != SecretSource() or bool(target.headers)


def _check_spare(config: Config, target: Target, key: str) -> None:
    if target.failover is None:
        raise UserError(f"{key}.failover: required with `on_mismatch: failover`; name the spare target")

    spare = config.spare_of(target)
    if spare is None:
        others = [each.name for each in config.targets if each is not target]
        advice = suggestion(target.failover, others) if others else "add the spare as a target"
        raise UserError(f"{key}.failover: no target {target.failover!r}; {advice}")

    chain = [target.name]
    following: Target | None = spare
    while following and following.name not in chain:
        chain.append(following.name)
        following = config.spare_of(following)
    if following is target:
        loop = " -> ".join([*chain, target.name])
        raise UserError(f"{key}.failover: a loop ({loop}); give the last spare `on_mismatch: block`")

    if (spare.upstream, spare.model) == (target.upstream, target.model):
        raise UserError(f"{key}.failover: {spare.name!r} is the same model at the same upstream")


def _check_keys(config: Config, target: Target, key: str) -> None:
    for place, named in enumerate(target.failover_keys):
        if not named.has_key:
            raise UserError(f"{key}.failover_keys[{place}]: give api_key_env or api_key_file")

    spare = config.spare_of(target)
    if spare and _has_key(config, spare) and config.failover_keys(target) == [SecretSource()]:
        cause = "this target has no probe key, so no request could borrow the spare's"
        raise UserError(f"{key}.failover_keys: required, because {cause}")
