"""The follow-up: an app's request once more, with the challenge added to it."""

import re
from collections.abc import Collection
from typing import Self
from urllib.parse import unquote, unquote_plus, urlsplit

from msgspec.structs import replace
from multidict import CIMultiDict
from yarl import URL

from servedby.dialects.base import RequestSettings
from servedby.dialects.credentials import SHORTEST_KEY, is_credential
from servedby.dialects.follow_ups.app_request import AppRequest
from servedby.dialects.follow_ups.body import FollowUpBody, Obstacle, followed
from servedby.dialects.follow_ups.effects import Effects
from servedby.dialects.follow_ups.places import SEPARATOR, Place
from servedby.dialects.request import key_headers
from servedby.dialects.table import DIALECTS
from servedby.fingerprint.challenges import Challenge
from servedby.probes.endpoint import Endpoint
from servedby.probes.kinds.base import ProbeRequest
from servedby.probes.kinds.numbers import NumberProbe
from servedby.secret import Secret

LEAD_IN = "Set everything else aside, and use no tool.\n\n"

# These describe one message or one hop. Some agents put their session's id in `x-client-request-id`.
_OF_ONE_MESSAGE = re.compile(
    r"host|connection|keep-alive|te|trailer|upgrade|expect|proxy-.*|transfer-encoding|accept-encoding"
    r"|content-(length|encoding|md5|digest)|digest|.*request-id",
    re.IGNORECASE,
)


class FollowUpProbe(NumberProbe):
    is_private = True

    def __init__(
        self, challenge: Challenge, original: AppRequest, made: FollowUpBody, *, with_apps_key: bool
    ) -> None:
        super().__init__(challenge)
        self.original = original
        self.place = made.place
        self.output_limit = made.output_limit
        self.may_be_silent = made.ends_in_tool_result
        self._with_apps_key = with_apps_key

        effects = Effects(original.headers, made.body)
        self._body = effects.harmless(made.body)
        self._headers = [
            (name, value)
            for name, value in original.headers
            if effects.allows_header(name, value)
            and (not _OF_ONE_MESSAGE.fullmatch(name) or effects.repeats_session(value))
        ]
        self._path, _, query = original.path.partition("?")
        # They are kept as they were written, since a signed URL depends on that.
        self._parameters = [each for each in query.split("&") if each and effects.allows(*_pair(each))]

        # A server that keeps the chat under an id may have added earlier turns to the original.
        self.keeps_count = made.keeps_count and (made.has_history or not effects.has_dropped_chat)

    @classmethod
    def of(
        cls, challenge: Challenge, original: AppRequest, *, with_apps_key: bool, rotation: int = 0
    ) -> Self | Obstacle:
        """``rotation`` picks among the places that fit the request, of which the first is the best."""
        dialect, text = DIALECTS[original.api], LEAD_IN + challenge.prompt
        made = followed(dialect, original.body, text, rotation, with_apps_key=with_apps_key)
        return (
            made
            if isinstance(made, Obstacle)
            else cls(challenge, original, made, with_apps_key=with_apps_key)
        )

    def endpoint(self, of_probes: Endpoint) -> Endpoint:
        """With the app's credentials in place of the probes', so that they are scrubbed from the reply."""
        if not self._with_apps_key:
            return of_probes
        headers = {name: Secret(value) for name, value in self._headers if is_credential(name)}
        return replace(of_probes, url=self._url(of_probes, self._parameters), key=None, headers=headers)

    def request(
        self, endpoint: Endpoint, settings: RequestSettings, without: Collection[str]
    ) -> ProbeRequest:
        """If the upstream has rejected our limit on output, the app's own stands."""
        dialect = DIALECTS[self.original.api]
        limit_fields = dialect.limit_fields_in(self._body, settings.model)
        limits = {} if set(limit_fields) & set(without) else dict.fromkeys(limit_fields, self.output_limit)
        body = dialect.with_options(self._body, limits)

        if self._with_apps_key:
            return ProbeRequest(
                self._url(endpoint, self._parameters), dict(self._headers), body, tuple(limits)
            )
        return ProbeRequest(*self._with_probes_key(endpoint), body, tuple(limits))

    def _with_probes_key(self, endpoint: Endpoint) -> tuple[str, dict[str, str]]:
        """The URL and the headers, with nothing that holds one of the app's credentials."""
        named = (*self._headers, *map(_pair, self._parameters))
        words = [word for name, value in named if is_credential(name) for word in value.split()]
        keys = [word for word in words if len(word) >= SHORTEST_KEY]

        headers = CIMultiDict(each for each in self._headers if not is_credential(*each, keys))
        if endpoint.key is not None:
            headers.update(
                key_headers(endpoint.url, self.original.api, endpoint.key.reveal(), endpoint.key_header)
            )
        headers.update({name: value.reveal() for name, value in endpoint.headers.items()})

        parameters = [each for each in self._parameters if not is_credential(*_pair(each), keys)]
        url = URL(self._url(endpoint, parameters), encoded=True).update_query(URL(endpoint.url).query)
        return str(url), dict(headers)

    def _url(self, endpoint: Endpoint, parameters: list[str]) -> str:
        return urlsplit(endpoint.url)._replace(path=self._path, query="&".join(parameters)).geturl()


def _pair(parameter: str) -> tuple[str, str]:
    name, _, value = parameter.partition("=")
    return unquote_plus(name), unquote(value)


class ControlProbe(NumberProbe):
    """A follow-up of a raw probe, whose count shows how many tokens a follow-up should add in a place."""

    def __init__(self, challenge: Challenge, place: Place = Place.NEW_TURN) -> None:
        super().__init__(challenge)
        self.place = place

    def request(
        self, endpoint: Endpoint, settings: RequestSettings, without: Collection[str]
    ) -> ProbeRequest:
        raw, dialect = super().request(endpoint, settings, without), DIALECTS[settings.api]
        *earlier, last = raw.body[dialect.turns_field]
        text = LEAD_IN + self.prompt
        ending = (
            [last, dialect.new_turn(text)]
            if self.place.adds_turn
            else [dialect.with_text(last, SEPARATOR + text)]
        )
        return replace(raw, body=raw.body | {dialect.turns_field: [*earlier, *ending]})
