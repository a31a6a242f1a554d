"""Where apps put their keys."""

import re
from collections.abc import Iterable
from urllib.parse import unquote

from multidict import CIMultiDictProxy

from servedby.config.schema import Upstream
from servedby.dialects.request import KEY_PARAMETERS
from servedby.dialects.table import DIALECTS

_USUAL_HEADERS = tuple(
    name.lower()
    for dialect in DIALECTS.values()
    for name in (*dialect.key_headers, *dialect.azure_key_headers)
)

_KEY_PARAMETER = re.compile(rf"[?&](?:{'|'.join(KEY_PARAMETERS)})=([^&]+)")


def key_header_names(upstreams: Iterable[Upstream]) -> tuple[str, ...]:
    own = (upstream.api_key_header.lower() for upstream in upstreams if upstream.api_key_header)
    return tuple(dict.fromkeys((*_USUAL_HEADERS, *own)))


def offered_keys(headers: CIMultiDictProxy[str], names: Iterable[str], target: str = "") -> list[str]:
    """Return each key without its "Bearer". Some clients send several, one a placeholder."""
    keys = [
        _without_scheme(value) for name in names if name in headers for value in headers.getall(name) if value
    ]
    return keys + [unquote(key) for key in _KEY_PARAMETER.findall(target)] if "?" in target else keys


def _without_scheme(credentials: str) -> str:
    scheme, _, rest = credentials.partition(" ")
    return rest.lstrip() if scheme.lower() == "bearer" else credentials
