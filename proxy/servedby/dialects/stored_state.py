"""Whether a request depends on something that only its own upstream has, in any dialect."""

from collections.abc import Iterator
from typing import Any

from servedby.dialects.base import Json

_AT_THE_TOP = {
    "previous_response_id": "a stored response",
    "conversation": "a stored conversation",
    "background": "a background job",  # Its result would be asked for at the first upstream.
    "container": "a container",
    "cachedContent": "a cached content",
    "cached_content": "a cached content",
}
_ANYWHERE = {
    "file_id": "an uploaded file",
    "file_ids": "an uploaded file",
    "vector_store_ids": "a vector store",
    "fileSearchStoreNames": "a file search store",
    "file_search_store_names": "a file search store",
    "container": "a container",
    "container_id": "a container",
    "approval_request_id": "a stored approval request",
}
_BY_ID = {"prompt": "a stored prompt", "audio": "a stored audio reply"}

# These hold the app's own schemas and data, in which any name may turn up.
_APPS_OWN = frozenset(
    {"parameters", "input_schema", "input_examples", "schema", "json_schema", "metadata", "args", "response"}
    | {"parametersJsonSchema", "responseSchema", "responseJsonSchema", "response_schema", "labels"}
)


def stored_state(request: Json) -> str | None:
    """What it depends on, in words."""
    for field, words in _AT_THE_TOP.items():
        if request.get(field):
            return words
    return next(filter(None, map(_state_named_by, _objects(request))), None)


def _objects(request: Json) -> Iterator[Json]:
    waiting: list[Any] = [request]
    while waiting:
        value = waiting.pop()
        if isinstance(value, list):
            waiting += value
        elif isinstance(value, dict):
            yield value
            is_tool_call = str(value.get("type")).endswith("tool_use")  # Its `input` is the app's own too.
            if not is_tool_call:
                waiting += (inner for field, inner in value.items() if field not in _APPS_OWN)


def _state_named_by(part: Json) -> str | None:
    if isinstance(part.get("id"), str) and _is_reference(part):
        return "a stored item"
    uri = part.get("fileUri") or part.get("file_uri")
    if uri and "/files/" in f"/{uri}":  # Any upstream can fetch a public URL.
        return "an uploaded file"

    for field, value in part.items():
        if field in _ANYWHERE and value and not isinstance(value, dict):
            return _ANYWHERE[field]
        if field in _BY_ID and isinstance(value, dict) and "id" in value:
            return _BY_ID[field]
    return None


def _is_reference(item: Json) -> bool:
    """An item of a Responses request that stands for one kept upstream, and does not carry its content."""
    if item.get("type") == "reasoning":
        return not (item.get("encrypted_content") or item.get("content"))
    return item.get("type") == "item_reference" or len(item) == 1
