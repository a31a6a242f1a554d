"""Reads requests that repeat a header, such as ``User-Agent``, which aiohttp alone would refuse."""

from typing import Any

from aiohttp import web
from aiohttp.http_exceptions import BadHttpMessage
from aiohttp.http_parser import HeadersParser
from aiohttp.streams import EMPTY_PAYLOAD, StreamReader
from aiohttp.typedefs import RawHeaders
from multidict import CIMultiDict, CIMultiDictProxy

from servedby.http.internals import python_parser, swap_parser
from servedby.traffic.wire.framing import LONGEST_LINE, MOST_HEADERS, READ_BUFFER

# With two of these, the next hop could disagree with us on where a request ends or whom it is for.
_NEVER_REPEATED = ("Content-Length", "Transfer-Encoding", "Host")


class _RepeatableHeaders(HeadersParser):
    def parse_headers(self, lines: list[bytes]) -> tuple[CIMultiDictProxy[str], RawHeaders]:
        """Parse each line alone, so that aiohttp checks it but sees no repetition."""
        headers, raw_headers = CIMultiDict[str](), list[tuple[bytes, bytes]]()
        for line in filter(None, lines):
            one, raw = super().parse_headers([line, b""])
            headers.extend(one)
            raw_headers += raw

        if any(len(headers.getall(name, ())) > 1 for name in _NEVER_REPEATED):
            raise BadHttpMessage("a framing header is repeated")
        return CIMultiDictProxy(headers), tuple(raw_headers)


class RequestParser:
    """Takes the place of a connection's parser.

    It uses aiohttp's fast parser until that refuses a repeated header. The slow one then reads that head.
    """

    def __init__(self, connection: web.RequestHandler) -> None:
        self._last_body: StreamReader = EMPTY_PAYLOAD
        self._connection = connection
        self._inner = swap_parser(connection, self)
        self._head = bytearray()  # What has come since the latest request ended.

    def feed_data(self, data: bytes) -> Any:
        is_in_head = self._last_body.is_eof()
        try:
            parsed = self._inner.feed_data(data)
        except BadHttpMessage as error:
            if not (is_in_head and error.message.startswith("Duplicate")):
                raise
            self._inner = self._slow()
            parsed = self._inner.feed_data(bytes(self._head) + data)

        if messages := parsed[0]:
            self._last_body = messages[-1][1]
            self._head.clear()
        elif is_in_head:
            self._head += data if self._head else data.lstrip(b"\r\n")  # Blank lines have no limit.
        return parsed

    def message_consumed(self) -> None:
        self._inner.message_consumed()

    def pause_reading(self) -> None:
        self._inner.pause_reading()

    def set_upgraded(self, is_upgraded: bool) -> None:
        self._inner.set_upgraded(is_upgraded)

    def _slow(self) -> Any:
        return python_parser(
            self._connection,
            _RepeatableHeaders(LONGEST_LINE, MOST_HEADERS, LONGEST_LINE),
            limit=READ_BUFFER,
            max_line_size=LONGEST_LINE,
            max_field_size=LONGEST_LINE,
            max_headers=MOST_HEADERS,
            payload_exception=web.RequestPayloadError,
            auto_decompress=False,
        )
