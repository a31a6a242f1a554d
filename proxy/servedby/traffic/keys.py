"""Where apps put their keys."""

import re
from collections.abc import Iterable
from urllib.parse import unquote

from multidict import CIMultiDictProxy

from servedby.config.schema import Upstream
from servedby.dialects.request import ACCOUNT_HEADERS, KEY_PARAMETERS
from servedby.dialects.table import DIALECTS

_USUAL_HEADERS = tuple(
    name.lower()
    for dialect in DIALECTS.values()
    for name in (*dialect.key_headers, *dialect.azure_key_headers)
)

SHORTEST_KEY = 8  # Local servers take placeholders such as "x", which turn up in any text.

# Every gateway has its own name: Helicone-Auth, x-portkey-api-key, subscription-key, client_secret.
_CREDENTIAL_NAME = re.compile(
    r"auth(?!or\b)|(?:(?<!idempotency-)key|token|secret|password|credentials?|signature|jwt)(?![a-z])"
)
_KEY_PARAMETER = re.compile(rf"[?&](?:{'|'.join(KEY_PARAMETERS)})=([^&]+)")
_SEPARATORS = re.compile(r"[\s=:;,&?\"']")


def key_header_names(upstreams: Iterable[Upstream]) -> tuple[str, ...]:
    own = (upstream.api_key_header.lower() for upstream in upstreams if upstream.api_key_header)
    return tuple(dict.fromkeys((*_USUAL_HEADERS, *own)))


def offered_keys(headers: CIMultiDictProxy[str], names: Iterable[str], target: str = "") -> list[str]:
    """Each without its "Bearer". Some clients fill several places, one with a placeholder."""
    keys = [_without_scheme(value) for name in names for value in headers.getall(name, ()) if value]
    return keys + [unquote(key) for key in _KEY_PARAMETER.findall(target)] if "?" in target else keys


def is_credential(name: str, text: str, keys: list[str]) -> bool:
    """Whether a header or a parameter has a credential's name, or holds one of these keys in its text."""
    if name.lower() in ACCOUNT_HEADERS or _CREDENTIAL_NAME.search(name.lower()):
        return True
    return any(
        key in (form if len(key) >= SHORTEST_KEY else _SEPARATORS.split(form))
        for form in (text, unquote(text))
        for key in keys
    )


def _without_scheme(credentials: str) -> str:
    scheme, _, rest = credentials.partition(" ")
    return rest.lstrip() if scheme.lower() == "bearer" else credentials
