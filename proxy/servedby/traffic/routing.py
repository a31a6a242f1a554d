"""Which upstream a request goes to, and under which path. A request never has a say in the host."""

import functools
import re
from collections.abc import Mapping
from urllib.parse import unquote

import msgspec
from yarl import URL

from servedby.config.schema import Upstream
from servedby.dialects.base import Dialect
from servedby.dialects.table import route_of
from servedby.traffic.outcomes import Failure, RequestOutcome, Route

# What apps put in front of every path, and what an upstream's own path stands in for.
VERSION_PATH = "/v1"

# Nearly all requests go to a few short paths.
_MOST_REMEMBERED = 256
_LONGEST_REMEMBERED = 200

_AZURE_DEPLOYMENT = re.compile(r"/deployments/([^/]+)/")

# These calls name a model, but it does not run, and they cost nothing. Many relays don't offer them.
_TOKEN_COUNTS = ("/count_tokens", "/input_tokens", ":countTokens", "/tokenize")


class Destination(msgspec.Struct, frozen=True, gc=False):
    upstream: str
    target: str  # The path and query to ask the upstream for.
    route: str
    dialect: Dialect | None  # The one that reads the reply.
    model_in_path: str  # Some dialects name the model there, and so does Azure.
    default_deployment: str  # What the upstream's URL names.
    may_run_model: bool

    def model(self, named: str) -> str:
        """The model that is asked for, given the one that the request names."""
        return self.model_in_path or named or self.default_deployment


class _Mount(msgspec.Struct, frozen=True):
    upstream: str
    prefix: str
    path: str
    query: str
    deployment: str


class Router:
    def __init__(self, upstreams: Mapping[str, Upstream]) -> None:
        mounts = []
        for name, upstream in upstreams.items():
            url = URL(upstream.url)
            path = url.raw_path.rstrip("/")
            mounts.append(
                _Mount(name, upstream.prefix, path, url.raw_query_string, _deployment_in(path + "/"))
            )
        self._mounts = sorted(mounts, key=lambda mount: len(mount.prefix), reverse=True)
        self._locate_again = functools.lru_cache(_MOST_REMEMBERED)(self._locate)

    def locate(self, method: str, target: str) -> Destination:
        """Map a request's raw path and query, keeping every escape. Raises Failure."""
        is_plain = "?" not in target and len(target) <= _LONGEST_REMEMBERED  # A query may hold a key.
        return self._locate_again(method, target) if is_plain else self._locate(method, target)

    def _locate(self, method: str, target: str) -> Destination:
        if not target.startswith("/"):
            # Such a client takes us for a forward proxy, and its key is meant for some other host.
            message = "this is not a forward proxy; give its address as the base URL"
            raise Failure(RequestOutcome.REJECTED, 400, "invalid_target", message)

        path, mark, query = target.partition("?")
        mount = self._mount_of(path)
        path = path.removeprefix(mount.prefix)
        dialect, route = (route_of(path) if method == "POST" else None) or (None, Route.OTHER)
        model = (dialect and dialect.model_in_path(path)) or _deployment_in(path)
        may_run_model = method == "POST" and not path.endswith(_TOKEN_COUNTS)

        if mount.path:
            path = _below(mount.path, path)
        if mount.query:
            mark, query = "?", _with_defaults(query, mount.query)

        target = (path or "/") + mark + query
        return Destination(mount.upstream, target, route, dialect, model, mount.deployment, may_run_model)

    def _mount_of(self, path: str) -> _Mount:
        for mount in self._mounts:
            if _starts_with(path, mount.prefix):
                return mount

        prefixes = ", ".join(sorted(mount.prefix for mount in self._mounts))
        raise Failure(
            RequestOutcome.REJECTED, 404, "no_upstream", f"the path must start with one of {prefixes}"
        )


def _starts_with(path: str, segments: str) -> bool:
    return path == segments or path.startswith(segments + "/")


def _deployment_in(path: str) -> str:
    match = _AZURE_DEPLOYMENT.search(path)
    return unquote(match[1]) if match else ""


def _below(base: str, path: str) -> str:
    # Apps may also repeat a longer version that the upstream's URL ends in, such as /v1beta.
    last = base[base.rfind("/") :]
    version = last if last.startswith(VERSION_PATH) and _starts_with(path, last) else VERSION_PATH
    if _starts_with(path, version):
        path = path.removeprefix(version)
    if _climbs_out(path):
        raise Failure(
            RequestOutcome.REJECTED, 400, "invalid_target", "the path leads out of the upstream's URL"
        )
    return base + path


def _climbs_out(path: str) -> bool:
    """Whether a server that decodes escapes and resolves ``..`` would end up above where the path starts."""
    plain = unquote(path)
    if ".." not in plain:
        return False

    depth = 0
    for segment in re.split(r"[/\\]", plain):
        if segment == "..":
            depth -= 1
        elif segment not in ("", "."):
            depth += 1
        if depth < 0:
            return True
    return False


def _with_defaults(query: str, defaults: str) -> str:
    """Add the parameters of the upstream's URL, such as Azure's api-version, that the app did not set."""
    given = query.split("&") if query else []
    names = {parameter.partition("=")[0] for parameter in given}
    missing = [parameter for parameter in defaults.split("&") if parameter.partition("=")[0] not in names]
    return "&".join(given + missing)
