"""An app's connection to the traffic port."""

import asyncio
from typing import Any

from aiohttp import web

from servedby.http.internals import has_malformed_body, has_requests
from servedby.traffic.faults import log_fault
from servedby.traffic.outcomes import Failure, RequestOutcome
from servedby.traffic.wire.framing import LONGEST_LINE, MOST_HEADERS, READ_BUFFER
from servedby.traffic.wire.parsing import RequestParser


class AppConnection(web.RequestHandler):
    """An app that closes its sending side has hung up, as it has for nginx."""

    _has_paused = False

    def __init__(self, server: web.Server) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            read_bufsize=READ_BUFFER,
            max_line_size=LONGEST_LINE,
            max_field_size=LONGEST_LINE,
            max_headers=MOST_HEADERS,
        )
        RequestParser(self)

    @property
    def is_busy(self) -> bool:
        unsent = self.transport.get_write_buffer_size() if self.transport else 0
        return has_requests(self) or unsent > 0

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if has_malformed_body(self):
            self.force_close()

    def pause_reading(self) -> None:
        self._has_paused = True
        super().pause_reading()

    def resume_reading(self, resume_parser: bool = True) -> None:
        """aiohttp runs its parser again after every read. That is needed only after a pause."""
        if self._has_paused:
            super().resume_reading(resume_parser)

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """aiohttp's own error pages and logs quote the offending line, which may be the one with the key."""
        if status < 500:
            problem = "the request is not valid HTTP/1.1, or its headers are too large"
            return Failure(RequestOutcome.REJECTED, status, "invalid_request", problem).reply(request)

        self.log_exception(exc_info=exc)
        if request.writer.output_size:
            raise ConnectionError("a reply has begun")
        return Failure(RequestOutcome.BROKEN, 502, "proxy_error", "internal error").reply(request)

    def log_exception(self, *args: Any, **kw: Any) -> None:
        # aiohttp also comes here when an app hangs up while the rest of its upload is being discarded.
        if self.connected and (error := kw.get("exc_info")):
            log_fault("serving a request", error)
