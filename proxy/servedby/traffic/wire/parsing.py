"""Reads requests that repeat a header, such as ``User-Agent``, which aiohttp alone would refuse."""

import asyncio
from typing import Any

from aiohttp import web
from aiohttp.http_exceptions import BadHttpMessage
from aiohttp.http_parser import HeadersParser, HttpRequestParserPy
from aiohttp.streams import EMPTY_PAYLOAD, StreamReader
from aiohttp.typedefs import RawHeaders
from multidict import CIMultiDict, CIMultiDictProxy

from servedby.traffic.wire.framing import LONGEST_LINE, MOST_HEADERS, READ_BUFFER

# With two of these, the next hop could disagree with us on where a request ends or whom it is for.
_NEVER_REPEATED = ("Content-Length", "Transfer-Encoding", "Host")


class _RepeatableHeaders(HeadersParser):
    def parse_headers(self, lines: list[bytes]) -> tuple[CIMultiDictProxy[str], RawHeaders]:
        """Each line alone, so that it is checked as strictly as ever."""
        headers, raw_headers = CIMultiDict[str](), list[tuple[bytes, bytes]]()
        for line in filter(None, lines):
            one, raw = super().parse_headers([line, b""])
            headers.extend(one)
            raw_headers += raw

        if any(len(headers.getall(name, ())) > 1 for name in _NEVER_REPEATED):
            raise BadHttpMessage("a framing header is repeated")
        return CIMultiDictProxy(headers), tuple(raw_headers)


class RequestParser:
    """aiohttp's fast parser, until it refuses a repeated header. Its slow one then reads that head again."""

    def __init__(self, connection: web.RequestHandler) -> None:
        self.last_body: StreamReader = EMPTY_PAYLOAD  # That of the latest request.

        self._connection = connection
        self._parser: Any = connection._parser
        self._head = bytearray()  # What has come since the latest request ended.

    def feed_data(self, data: bytes) -> Any:
        if self.last_body.is_eof():
            self._head += data if self._head else data.lstrip(b"\r\n")  # Blank lines have no limit.
        try:
            parsed = self._parser.feed_data(data)
        except BadHttpMessage as error:
            if not (self._head and error.message.startswith("Duplicate")):
                raise
            self._parser = self._slow()
            parsed = self._parser.feed_data(bytes(self._head))

        if messages := parsed[0]:
            self.last_body = messages[-1][1]
            self._head.clear()
        return parsed

    def message_consumed(self) -> None:
        self._parser.message_consumed()

    def pause_reading(self) -> None:
        self._parser.pause_reading()

    def set_upgraded(self, is_upgraded: bool) -> None:
        self._parser.set_upgraded(is_upgraded)

    def _slow(self) -> HttpRequestParserPy:
        parser = HttpRequestParserPy(
            self._connection,
            asyncio.get_running_loop(),
            READ_BUFFER,
            max_line_size=LONGEST_LINE,
            max_field_size=LONGEST_LINE,
            max_headers=MOST_HEADERS,
            payload_exception=web.RequestPayloadError,
            auto_decompress=False,
            max_msg_queue_size=self._connection._max_msg_queue_size,
        )
        parser._headers_parser = _RepeatableHeaders(LONGEST_LINE, MOST_HEADERS, LONGEST_LINE)
        return parser
