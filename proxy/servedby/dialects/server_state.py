"""What a request leaves to its server, in any dialect: state that it keeps, and work that it adds."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

from servedby.dialects.base import Json
from servedby.dialects.decoding import dig


class Task(Enum):
    STORES = auto()  # The request is complete only with something that this one upstream holds.
    ACTS = auto()  # The server searches, or calls other services.
    EDITS = auto()  # The server may shorten the input, or bill for text that it did not send.


# The fields at the top of a request. With any of them, the request alone does not tell what is billed.
FIELDS = {
    "previous_response_id": (Task.STORES, "a stored response"),
    "conversation": (Task.STORES, "a stored conversation"),
    "thread": (Task.STORES, "a stored conversation"),
    "background": (Task.STORES, "a background job"),  # Its result would be asked for at the same upstream.
    "prompt": (Task.STORES, "a stored prompt"),
    "preset": (Task.STORES, "a stored preset"),
    "container": (Task.STORES, "a container"),
    "cachedContent": (Task.STORES, "a cached content"),
    "cached_content": (Task.STORES, "a cached content"),
    "mcp_servers": (Task.ACTS, "an MCP server"),
    "plugins": (Task.ACTS, "a plugin"),
    "data_sources": (Task.ACTS, "a search"),
    "web_search_options": (Task.ACTS, "a search"),
    "search_parameters": (Task.ACTS, "a search"),
    "enable_search": (Task.ACTS, "a search"),
    "context_management": (Task.EDITS, "context management"),
    "compaction": (Task.EDITS, "compaction"),
    "truncation": (Task.EDITS, "truncation"),
    "transforms": (Task.EDITS, "a transform"),
    "documents": (Task.EDITS, "documents that a template adds"),
    "prediction": (Task.EDITS, "a predicted output"),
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

# These hold the app's own schemas and data, in which any name may turn up.
_APPS_OWN = frozenset(
    {"parameters", "input_schema", "input_examples", "schema", "json_schema", "metadata", "args", "response"}
    | {"parametersJsonSchema", "responseSchema", "responseJsonSchema", "response_schema", "labels"}
)


def asked_of_server(request: Json, task: Task) -> str | None:
    """The first field at the top of a request that sets the server this kind of task."""
    fields = (field for field in request if field in FIELDS and FIELDS[field][0] is task)
    return next((field for field in fields if _is_on(field, request[field])), None)


def changes_input(request: Json) -> bool:
    """Whether the server adds to what the request holds, or may drop some of it."""
    return any(asked_of_server(request, task) for task in Task)


def stored_state(request: Json) -> str | None:
    """What a request depends on, anywhere in it, that only its own upstream has. It is given in words."""
    if field := asked_of_server(request, Task.STORES):
        return FIELDS[field][1]
    return next(filter(None, map(_state_named_by, _objects(request))), None)


def _is_on(field: str, value: Any) -> bool:
    if field == "prompt":  # The older /completions has its text there.
        return bool(dig(value, "id"))
    if field == "context_management" and isinstance(edits := dig(value, "edits"), list):
        # Nothing counts on earlier thinking, so an edit that clears only that changes nothing.
        return not all(str(dig(edit, "type")).startswith("clear_thinking") for edit in edits)
    # An empty object turns a feature on with its defaults.
    return value not in (None, False, [], "", "disabled")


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
    if isinstance(part.get("id"), str) and is_reference(part):
        return "a stored item"
    uri = part.get("fileUri") or part.get("file_uri")
    if uri and "/files/" in f"/{uri}":  # Any upstream can fetch a public URL.
        return "an uploaded file"

    for field, value in part.items():
        if field in _ANYWHERE and value and not isinstance(value, dict):
            return _ANYWHERE[field]
        if field == "audio" and dig(value, "id"):
            return "a stored audio reply"
    return None


def is_reference(item: Json) -> bool:
    """An item of a Responses request that stands for one kept upstream, and does not carry its content."""
    if item.get("type") == "reasoning":
        return not (item.get("encrypted_content") or item.get("content"))
    return item.get("type") == "item_reference" or len(item) == 1
