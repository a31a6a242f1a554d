"""A whole request in any dialect: its headers and its body."""

from collections.abc import Collection, Mapping
from urllib.parse import parse_qs, urlsplit

import msgspec

from servedby.dialects.base import AZURE_HOSTS, FORM_FIELDS, SAMPLING_FIELDS, Api, Json, RequestSettings
from servedby.dialects.table import DIALECTS

_AWS_HOSTS = (".api.aws", ".amazonaws.com")

KEY_PARAMETERS = ("key", "api_key", "api-key", "access_token")  # In a query, as Gemini allows.

# Fields that would make answers incomparable with the bank's, by the reason that we give for refusing them.
_NOT_RAW = {
    "has a setting of its own": "model stream",
    "would add to the probe's one message": (
        "messages input prompt system instructions previous_response_id conversation prediction"
    ),
    "would give the model tools": "tools tool_choice functions function_call mcp_servers web_search_options",
    "would change how the model samples, and so its fingerprint": " ".join(SAMPLING_FIELDS),
    "would change the form of the answer": " ".join((*FORM_FIELDS, "background")),
}


def check_extra_body(body: Mapping[str, object]) -> None:
    """Raise ValueError if these extra fields would leave a probe anything but raw."""
    given = {field: field for field in body}
    for dialect in DIALECTS.values():
        given |= dialect.extra_fields(body)

    for reason, fields in _NOT_RAW.items():
        for field in fields.split():
            if field in given:
                raise ValueError(f"`{given[field]}` {reason}; a probe must stay raw")

    try:
        msgspec.json.encode(body)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"cannot be sent as JSON: {error}") from None


def request_body(settings: RequestSettings, prompt: str, rejected: Collection[str] = ()) -> Json:
    """Extra fields extend the dialect's objects, replace its other values, and remove a field when null.

    ``rejected`` are those of the dialect's optional fields that the upstream does not take.
    """
    dialect = DIALECTS[settings.api]
    body = dialect.body(settings, prompt)
    options = dialect.options(body)
    for field in dialect.optional_fields:
        if field in rejected and field in options:
            value = options.pop(field)
            names = dialect.limit_fields if field in dialect.limit_fields else ()
            if others := [name for name in names if name in dialect.optional_fields and name not in rejected]:
                options[others[0]] = value  # The upstream may know the limit by its other name.

    for field, value in settings.body.items():
        if value is None:
            body.pop(field, None)
        elif isinstance(value, dict) and isinstance(body.get(field), dict):
            body[field] |= value
        else:
            body[field] = value
    return body


def request_headers(settings: RequestSettings) -> dict[str, str]:
    """Every header but the key's."""
    accept = "text/event-stream" if settings.stream else "application/json"
    return {"Content-Type": "application/json", "Accept": accept} | DIALECTS[settings.api].headers(settings)


def key_headers(url: str, api: Api, key: str, name: str | None = None) -> dict[str, str]:
    """The headers that carry the key: the one named, else Azure's for its URLs, else the dialect's."""
    parts, dialect = urlsplit(url), DIALECTS[api]
    host = parts.hostname or ""
    if name:
        names: tuple[str, ...] = (name,)
    elif host.endswith(AZURE_HOSTS) or "api-version" in parse_qs(parts.query):
        names = dialect.azure_key_headers
    elif host.endswith(_AWS_HOSTS):
        names = dialect.key_headers[:1]  # Bedrock answers 401 to a request with two.
    else:
        names = dialect.key_headers
    return {name: f"Bearer {key}" if name.lower() == "authorization" else key for name in names}
