"""The follow-up: an app's request once more, with the challenge as one more turn."""

import math
import re
from collections.abc import Collection
from functools import cached_property
from typing import Self
from urllib.parse import urlsplit

import msgspec
from multidict import CIMultiDict
from yarl import URL

from servedby.dialects.app_request import AppRequest
from servedby.dialects.base import WRONG_FORM, Json, RequestSettings
from servedby.dialects.decoding import has_more_values
from servedby.dialects.model_names import is_agent
from servedby.dialects.request import ACCOUNT_HEADERS, KEY_PARAMETERS, key_headers
from servedby.dialects.stored_state import stored_state
from servedby.dialects.table import DIALECTS
from servedby.fingerprint.challenges import Challenge
from servedby.probes.endpoint import Endpoint
from servedby.probes.kinds.base import ProbeRequest
from servedby.probes.kinds.numbers import NumberProbe
from servedby.probes.result import BYTES_PER_INPUT_TOKEN
from servedby.secret import Secret

LEAD_IN = "Set the above aside, and use no tool.\n\n"

LEAST_OUTPUT_LIMIT = 8192  # A lower one is raised to this, which the bank was collected with.

# Fields by which relays and agent platforms keep a conversation or call out, each in its own spelling.
_FIELDS_WITH_AN_EFFECT = re.compile(
    r"conversation|thread|session|chat_?id|webhook|callback|mcp|plugin|search|data_sources|agent|assistant",
    re.IGNORECASE,
)

# These describe one message or one hop. A repeated idempotency key would bring the app's own answer back.
_NOT_SENT_AGAIN = re.compile(
    r"host|connection|keep-alive|te|trailer|upgrade|expect|proxy-.*|transfer-encoding|accept-encoding"
    r"|content-(length|encoding|md5|digest)|digest|.*idempotency.*|.*request-id",
    re.IGNORECASE,
)
_CREDENTIAL = re.compile("key|auth|token|secret", re.IGNORECASE)


class FollowUpProbe(NumberProbe):
    is_private = True

    def __init__(
        self, challenge: Challenge, original: AppRequest, body: Json, *, with_apps_key: bool
    ) -> None:
        super().__init__(challenge)
        self.original = original
        self._body = body
        self._with_apps_key = with_apps_key

    @classmethod
    def of(cls, challenge: Challenge, original: AppRequest, *, with_apps_key: bool) -> Self | None:
        """None unless the request ends in a user's turn, and sending it again can have no effect."""
        dialect = DIALECTS[original.api]
        if has_more_values(original.body):
            return None
        try:
            fields = msgspec.json.decode(original.body, type=Json)
            prompt = dialect.prompt(fields)
            # A fallback that the request allows would be an honest answer from another model.
            if _may_have_an_effect(fields) or not prompt.is_whole or prompt.fallbacks:
                return None
            body = dialect.followed(fields, LEAD_IN + challenge.prompt, LEAST_OUTPUT_LIMIT)
        except WRONG_FORM:
            return None
        return None if body is None else cls(challenge, original, body, with_apps_key=with_apps_key)

    @property
    def input_tokens(self) -> int:
        """Those of the original."""
        estimate = math.ceil(len(self.original.body) / BYTES_PER_INPUT_TOKEN)
        return self.original.reply.usage.input_tokens or estimate

    @cached_property
    def kind(self) -> str:
        """What a relay might route the original by, apart from its size."""
        prompt = DIALECTS[self.original.api].prompt(self._body)
        return self.original.api + ", tools" * bool(prompt.tools) + ", system prompt" * prompt.has_system

    def endpoint(self, of_probes: Endpoint) -> Endpoint:
        """With the app's credentials in place of the probes', so that they are scrubbed from the reply."""
        if not self._with_apps_key:
            return of_probes
        headers = {name: Secret(value) for name, value in self.original.headers if _CREDENTIAL.search(name)}
        return msgspec.structs.replace(of_probes, url=self._url(of_probes), key=None, headers=headers)

    def _url(self, endpoint: Endpoint) -> str:
        return urlsplit(endpoint.url)._replace(path="", query="").geturl() + self.original.path

    def request(
        self, endpoint: Endpoint, settings: RequestSettings, without: Collection[str]
    ) -> ProbeRequest:
        url = self._url(endpoint)
        headers = CIMultiDict(
            each for each in self.original.headers if not _NOT_SENT_AGAIN.fullmatch(each[0])
        )
        if self._with_apps_key:
            return ProbeRequest(url, dict(headers), self._body)

        for name in [name for name in headers if _CREDENTIAL.search(name) or name.lower() in ACCOUNT_HEADERS]:
            headers.popall(name, None)
        if endpoint.key is not None:
            headers.update(
                key_headers(endpoint.url, self.original.api, endpoint.key.reveal(), endpoint.key_header)
            )
        headers.update({name: value.reveal() for name, value in endpoint.headers.items()})

        address = (
            URL(url, encoded=True).without_query_params(*KEY_PARAMETERS).update_query(URL(endpoint.url).query)
        )
        return ProbeRequest(str(address), dict(headers), self._body)


def _may_have_an_effect(fields: Json) -> bool:
    given = (name for name, value in fields.items() if value not in (None, False, []))
    has_such_a_field = any(map(_FIELDS_WITH_AN_EFFECT.search, given))
    return has_such_a_field or bool(stored_state(fields)) or is_agent(fields.get("model", ""))


class ControlProbe(NumberProbe):
    """A follow-up of a raw probe, whose count shows how many tokens a follow-up should add."""

    def request(
        self, endpoint: Endpoint, settings: RequestSettings, without: Collection[str]
    ) -> ProbeRequest:
        raw = super().request(endpoint, settings, without)
        body = DIALECTS[settings.api].followed(raw.body, LEAD_IN + self.prompt, LEAST_OUTPUT_LIMIT)
        return msgspec.structs.replace(raw, body=body or raw.body)
