"""Which headers and parameters of a request are credentials."""

import re
from collections.abc import Iterable
from urllib.parse import unquote

SHORTEST_KEY = 8  # Local servers take placeholders such as "x", which turn up in any text.

# These go with an app's own key, and are wrong beside any other.
_ACCOUNT_HEADERS = (
    "cookie",
    "openai-organization",
    "openai-project",
    "x-goog-user-project",
    "chatgpt-account-id",
    "anthropic-workspace-id",
)

# Every gateway has its own name: Helicone-Auth, x-portkey-api-key, subscription-key, client_secret.
_CREDENTIAL_NAME = re.compile(
    r"auth(?!or\b)|(?:(?<!idempotency-)key|token|secret|password|credentials?|signature|jwt)(?![a-z])"
)
_SEPARATORS = re.compile(r"[\s=:;,&?\"']")


def is_credential(name: str, text: str = "", keys: Iterable[str] = ()) -> bool:
    """Whether a header or a parameter has a credential's name, or holds one of these keys in its text."""
    if name.lower() in _ACCOUNT_HEADERS or _CREDENTIAL_NAME.search(name.lower()):
        return True
    return any(
        key in (form if len(key) >= SHORTEST_KEY else _SEPARATORS.split(form))
        for key in keys
        for form in (text, unquote(text))
    )
