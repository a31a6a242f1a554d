"""Measures an exchange as one step of its conversation."""

from collections.abc import Hashable
from itertools import groupby

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh32_intdigest

from servedby.conversations import bounds
from servedby.conversations.counting import Tokenizer
from servedby.conversations.counts import Billed, Counts, Growth, LeftOut, Prefix
from servedby.conversations.families import Family
from servedby.conversations.history import SYSTEM, Earlier, History, Pieces
from servedby.conversations.sizes import Size, difference, is_stored_reasoning, size_of_turn, total
from servedby.dialects.base import Api
from servedby.dialects.decoding import as_text
from servedby.dialects.prompt import Prompt
from servedby.dialects.turn import SHORTEST_CACHE_SECONDS, Role, Turn
from servedby.dialects.usage import Usage

# A cache's life is a promise only roughly, and the provider's clock starts before ours.
_SURE_SHARE_OF_LIFE = 0.8
_LONGEST_LIFE = 3600  # A longer one is only ever offered as a best effort.
_SHORTEST_CACHED = 600  # Providers cache from 1,024 tokens, which can be this few by our count.
_CACHE_BLOCK = 128  # Some cache in blocks, and bill the last part of one as new.
_LONG_REPLY = 500  # In tokens. The bounds of a shorter one are close enough.


class Request(Struct, frozen=True):
    """A request that succeeded, and how its model counts."""

    prompt: Prompt
    scope: Hashable  # Whose it is: the target and the account, since each has a cache of its own.
    family: Family
    tokenizer: Tokenizer
    started_at: float  # In seconds, on any one clock.
    ended_at: float
    written: Size  # The reply's.
    host: Hashable  # What tells the hosts of a router apart in their replies.


class Followed(Struct, frozen=True):
    mark: int  # Of the request. See `Pieces.mark`.
    size: Size
    counts: Counts  # Those of the input.
    may_run_tools_unseen: bool  # So the reply's counts may be those of several calls to the model.


def follow(history: History, request: Request, usage: Usage) -> Followed:
    """``usage`` must be empty unless the model that was asked for has read just this request, once."""
    return _Follower(history, request, usage).follow()


class _Follower:
    def __init__(self, history: History, request: Request, usage: Usage) -> None:
        self._history = history
        self._request = request
        self._family = request.family
        self._usage = usage
        self._settings = request.prompt.settings
        self._settings_checksum = xxh32_intdigest(
            msgspec.json.encode(replace(self._settings, output_limit=None))
        )
        self._host = hash(request.host) % 256

        self._pieces = Pieces(request.prompt, request.scope)
        self._known, self._earlier = history.longest_prefix(self._pieces)
        self._is_continued = self._earlier is not None and self._earlier.opening is not None
        if not self._is_continued and self._known != self._pieces.opening_length:
            self._known, self._earlier = self._pieces.opening_length, None
        self._new = [self._pieces.turn(at) for at in range(self._known, len(self._pieces))]

    def follow(self) -> Followed:
        pieces, earlier = self._pieces, self._earlier
        prefix = earlier or Earlier(self._size_of_opening(), self._request.ended_at)
        opening = prefix.opening or prefix

        added = self._size_of_added(self._new)
        size = total((prefix.size, added))
        mark = pieces.mark()
        # Chat Completions shows no trace of the tools that a server runs.
        is_unseen = opening.size.unbounded > 0 and self._request.prompt.api is Api.CHAT
        counts = Counts() if is_unseen else self._counts(prefix, opening, size, added)
        if self._is_continued:
            counts = replace(counts, conversation=prefix.conversation, turn=prefix.turn + bool(self._new))
        else:
            counts = replace(counts, conversation=mark)

        self._remember(prefix, opening, size, counts)
        return Followed(mark, size, counts, is_unseen)

    def _size_of_opening(self) -> Size:
        prompt, tokenizer = self._request.prompt, self._request.tokenizer
        turns = [self._pieces.turn(at) for at in range(SYSTEM, self._pieces.opening_length)]
        tools = Size(
            tools=tokenizer.count(bytes(prompt.raw_tools).decode(errors="replace")).all,
            unbounded=any(tool.is_builtin for tool in prompt.tools()),  # The provider adds their prompts.
        )
        return total((tools, *(size_of_turn(turn, tokenizer, self._family) for turn in turns)))

    def _size_of_added(self, turns: list[Turn]) -> Size:
        size = total((Size(), *(size_of_turn(each, self._request.tokenizer, self._family) for each in turns)))
        is_stored = any(map(is_stored_reasoning, turns))
        if not (size.reasoning or is_stored):
            return size

        replies = sum(role is Role.ASSISTANT for role, _ in groupby(turn.role for turn in turns))
        if replies == 1 and self._earlier and self._earlier.most_reasoning is not None:
            return size._replace(reasoning=self._earlier.most_reasoning)
        return size._replace(reasoning=bounds.UNBOUNDED_TOKENS) if is_stored else size

    def _counts(self, prefix: Earlier, opening: Earlier, size: Size, added: Size) -> Counts:
        tokens = self._usage.input_tokens
        if not tokens:  # Some relays report zero when they don't count.
            return Counts()

        if form := self._settings.output_format:  # Some providers put its schema in the prompt.
            size = size._replace(tools=size.tools + self._request.tokenizer.count(as_text(form)).all)
        whole = bounds.whole_input(tokens, size, self._family)
        is_low = whole.is_cut
        is_alike = self._earlier is not None and prefix.settings == self._settings_checksum

        return Counts(
            input=None if size.opaque else whole,
            step=self._step(prefix, size, added) if is_alike and not is_low else None,
            prefix=self._prefix(prefix, whole) if is_alike else None,
            left_out=self._left_out(prefix, opening, size) if is_low else LeftOut.NO,
            image_tokens=size.images,
        )

    def _step(self, earlier: Earlier, size: Size, added: Size) -> Growth | None:
        # At a user's turn, providers may drop earlier reasoning, and the traces of their own tools.
        has_user_turn = self._has_user_turn()
        if not earlier.input_tokens or added.opaque or (has_user_turn and size.opaque):
            return None

        growth = (self._usage.input_tokens or 0) - earlier.input_tokens
        dropped = earlier.size.reasoning if has_user_turn else 0
        brings_tools = bool(added.tools or (added.calls and not (earlier.size.calls or size.tools)))
        return Growth(
            earlier.input_tokens,
            bounds.added_to_input(growth, added, self._family, brings_tools=brings_tools, dropped=dropped),
            self._request.prompt.ends_in_tool_result - earlier.ends_in_tool_result,
            bounds.template_difference(size, self._family),
            added.images > 0,
            size.reasoning if has_user_turn else 0,
            None if brings_tools else self._beside_reply(earlier, growth, added, dropped),
        )

    def _beside_reply(self, earlier: Earlier, growth: int, added: Size, dropped: int) -> Billed | None:
        """A reply that comes back unchanged adds the tokens that it was billed as output."""
        if not (earlier.long_reply and self._new):
            return None
        (text, tokens), family = earlier.long_reply, self._family
        reply = self._size_of_added([turn for turn in self._new if turn.role is Role.ASSISTANT])
        if reply.text != text or bounds.output(tokens, reply, family, 0).excess:
            return None
        # A call may be framed otherwise in the input than in the output.
        rest = difference(added, reply._replace(turns=0, calls=0))
        return bounds.added_to_input(growth - tokens, rest, family, dropped=dropped)

    def _prefix(self, earlier: Earlier, whole: Billed) -> Prefix | None:
        is_alive = earlier.cached_from <= self._request.started_at <= earlier.cached_until
        if not (earlier.cacheable >= _SHORTEST_CACHED and is_alive and self._cache_seconds(whole=False)):
            return None
        may_be_lost = self._has_user_turn() and (earlier.has_tool_results or earlier.size.reasoning > 0)
        is_new_host = self._host not in earlier.hosts
        # A gateway may answer the same request with its stored reply, whose usage is that of the first time.
        may_be_stored = self._is_continued and not (self._new or earlier.was_cached)
        tokens = min(earlier.cacheable, whole.tokens, whole.most)  # Padding is not in the cache.
        return Prefix(tokens, may_be_lost or is_new_host or may_be_stored, earlier.conversation)

    def _left_out(self, prefix: Earlier, opening: Earlier, size: Size) -> LeftOut:
        """Some gateways report only the input that was not read from the cache."""
        tokens = self._usage.input_tokens or 0
        if self._usage.cached_tokens or self._earlier is None:
            return LeftOut.NO

        for cached in (prefix, opening):
            rest = bounds.added_to_input(tokens, difference(size, cached.size), self._family)
            is_long = cached.size.text + cached.size.tools >= _SHORTEST_CACHED
            is_rest = tokens <= rest.most + _CACHE_BLOCK and (cached is prefix or tokens >= rest.least)
            if is_long and is_rest:
                lacks_turns = cached.size.text - opening.size.text >= _SHORTEST_CACHED
                return LeftOut.YES if prefix.was_billed_in_full or lacks_turns else LeftOut.PERHAPS
        return LeftOut.NO

    def _remember(self, prefix: Earlier, opening: Earlier, size: Size, counts: Counts) -> None:
        pieces, request, usage = self._pieces, self._request, self._usage
        tokens, settings = usage.input_tokens or 0, self._settings_checksum
        is_low = counts.input.is_cut if counts.input else counts.left_out is not LeftOut.NO
        was_billed_in_full = prefix.was_billed_in_full or (
            self._earlier is None and tokens > 0 and not is_low
        )

        if not self._is_continued:
            opening.seen_at, opening.settings = request.ended_at, settings
            opening.conversation = opening.conversation or counts.conversation
            opening.was_billed_in_full = was_billed_in_full
            opening.hosts = bytes({*opening.hosts, self._host})
            self._note_cache(opening, self._opening_seconds(), int(self._family.least * opening.size.text))
            self._history.remember(pieces, pieces.opening_length, opening)
        elif self._known < len(pieces):
            self._history.forget(pieces, self._known)

        ends_in_tool_result = request.prompt.ends_in_tool_result
        entry = Earlier(
            size,
            request.ended_at,
            counts.conversation,
            counts.turn,
            settings,
            0 if is_low else tokens,
            self._most_reasoning(),
            self._long_reply(),
            ends_in_tool_result,
            ends_in_tool_result or size.calls > 0,
            was_billed_in_full,
            was_cached=bool(usage.cached_tokens or usage.cache_write_tokens),
            hosts=bytes([self._host]),
            opening=opening,
        )
        if self._is_continued and self._known == len(pieces):  # The same request has come again.
            entry.cached_from, entry.cached_until = prefix.cached_from, prefix.cached_until
            entry.hosts = bytes({*prefix.hosts, self._host})
            entry.was_cached |= prefix.was_cached
        if seconds := self._cache_seconds(whole=True):
            self._note_cache(entry, seconds, tokens)
        else:
            self._note_cache(entry, self._opening_seconds(), opening.cacheable)
        self._history.remember(pieces, len(pieces), entry)

    def _most_reasoning(self) -> int | None:
        """What the reply's reasoning can add to the next request."""
        usage, family = self._usage, self._family
        if usage.reasoning_tokens and (
            family.counts_reasoning or self._request.prompt.dialect.declares_reasoning
        ):
            return usage.reasoning_tokens + family.reasoning_step
        answer = round(family.usual * self._request.written.text)
        return max(usage.output_tokens - answer, 0) if usage.output_tokens else None

    def _long_reply(self) -> tuple[int, int] | None:
        """Only where our own count of it is rough, and its bill can hold no reasoning."""
        usage, family, written = self._usage, self._family, self._request.written
        if written.text < _LONG_REPLY or family.is_exact or written.reasoning or usage.reasoning_tokens:
            return None
        may_hide_reasoning = family.may_reason and not self._request.prompt.dialect.declares_reasoning
        return (written.text, usage.output_tokens) if usage.output_tokens and not may_hide_reasoning else None

    def _note_cache(self, entry: Earlier, seconds: int, tokens: int) -> None:
        """A provider that says how much it has cached is taken at its word."""
        request, usage = self._request, self._usage
        read, written = usage.cached_tokens or 0, usage.cache_write_tokens or 0
        if written or tokens < self._family.shortest_cached:
            tokens = min(tokens, read + written)

        entry.cacheable = tokens if seconds else 0
        if not entry.cached_from or request.started_at > entry.cached_until:
            entry.cached_from = request.ended_at
        entry.cached_until = request.started_at + _SURE_SHARE_OF_LIFE * min(seconds, _LONGEST_LIFE)

    def _cache_seconds(self, *, whole: bool) -> int:
        """How long the request is to be cached, or 0. Unless ``whole``, a mark on its opening will do."""
        last = range(max(len(self._pieces) - 3, self._pieces.opening_length), len(self._pieces))
        return self._asked_seconds(last) or (0 if whole else self._opening_seconds())

    def _opening_seconds(self) -> int:
        return self._asked_seconds(range(SYSTEM, self._pieces.opening_length), by_settings=False)

    def _asked_seconds(self, pieces: range, *, by_settings: bool = True) -> int:
        is_marked_api = self._request.prompt.api is Api.MESSAGES and not self._family.vocabulary
        if self._family.caches_by_itself and not (self._settings.caches_only_marks or is_marked_api):
            return SHORTEST_CACHE_SECONDS

        asked = [self._pieces.turn(at).cache_seconds for at in pieces]
        asked.append(self._settings.cache_seconds if by_settings else None)
        return min(filter(None, asked), default=0)

    def _has_user_turn(self) -> bool:
        """Whether the user has spoken since the earlier exchange, if only beside a tool's result."""
        return self._is_continued and any(
            turn.role is Role.USER or (turn.role is Role.TOOL and turn.texts) for turn in self._new
        )
