"""Where apps put their keys."""

from collections.abc import Iterable

from multidict import CIMultiDictProxy

from servedby.config.schema import Upstream
from servedby.dialects.table import DIALECTS

_USUAL_HEADERS = tuple(
    name.lower()
    for dialect in DIALECTS.values()
    for name in (*dialect.key_headers, *dialect.azure_key_headers)
)


def key_header_names(upstreams: Iterable[Upstream]) -> tuple[str, ...]:
    own = (upstream.api_key_header.lower() for upstream in upstreams if upstream.api_key_header)
    return tuple(dict.fromkeys((*_USUAL_HEADERS, *own)))


def offered_keys(headers: CIMultiDictProxy[str], names: Iterable[str]) -> list[str]:
    """Each without its "Bearer". Some clients fill several headers, one with a placeholder."""
    return [_without_scheme(value) for name in names for value in headers.getall(name, ()) if value]


def _without_scheme(credentials: str) -> str:
    scheme, _, rest = credentials.partition(" ")
    return rest.lstrip() if scheme.lower() == "bearer" else credentials
