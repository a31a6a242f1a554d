"""The form of a reply apart from its content. It shows which software wrote the reply, not which model."""

import re
from collections.abc import Iterable

import msgspec

from servedby.dialects.base import Api

# A shape is stored, so an upstream may put only a few short words in it.
MOST_USAGE_FIELDS = 16
_FIELD_NAME = re.compile(r"[a-zA-Z][a-zA-Z_]{0,39}(?:\d{1,2}[a-z_]{0,12})?")
_ID_PREFIX = re.compile(r"(?:[a-z]{3,12}[-_]){0,2}")

# One server adds or leaves out these fields of its usage by what the request asked for or made it do.
_OCCASIONAL_FIELDS = frozenset(
    {"attribution", "iterations", "fallback_credit", "server_tool_use", "server_tool_use_details"}
    | {"cachedContentTokenCount", "cacheTokensDetails", "thoughtsTokenCount", "candidatesTokenCount"}
    | {"candidatesTokensDetails", "toolUsePromptTokenCount", "toolUsePromptTokensDetails"}
)


class Shape(msgspec.Struct, frozen=True, order=True, cache_hash=True):
    api: Api
    stream: bool
    id_prefix: str = ""  # Such as `chatcmpl-` or `msg_bdrk_`.
    id_length: int = 0  # Of what follows the prefix.
    usage_fields: tuple[str, ...] = ()  # Sorted. Empty if the reply reported no usage.

    def __post_init__(self) -> None:
        # It is done here so that stored shapes compare equal with new ones.
        if not _OCCASIONAL_FIELDS.isdisjoint(self.usage_fields):
            regular = tuple(name for name in self.usage_fields if name not in _OCCASIONAL_FIELDS)
            msgspec.structs.force_setattr(self, "usage_fields", regular)

    @classmethod
    def of(cls, api: Api, stream: bool, reply_id: str, usage_fields: Iterable[str]) -> "Shape":
        prefix = match[0] if (match := _ID_PREFIX.match(reply_id)) else ""
        fields = sorted(filter(_FIELD_NAME.fullmatch, set(usage_fields) - _OCCASIONAL_FIELDS))[
            :MOST_USAGE_FIELDS
        ]
        return cls(api, stream, prefix, len(reply_id) - len(prefix), tuple(fields))

    def __str__(self) -> str:
        ids = f"ids of {self.id_length} characters" if self.id_length else "no ids"
        return f"{ids} after `{self.id_prefix}`" if self.id_prefix else ids
