"""Name lookups that can hang without holding up anything else.

A lookup cannot be interrupted, and the event loop's own run in a small pool of threads. A few hanging names
would fill that pool. Here each name has its own thread, which all who want that name share.
"""

import asyncio
import socket
import threading
from concurrent.futures import Future

from aiohttp.abc import AbstractResolver, ResolveResult

_Question = tuple[str, int, socket.AddressFamily]

_under_way: dict[_Question, Future[list[ResolveResult]]] = {}


class Resolver(AbstractResolver):
    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        question = (host, port, family)
        answer = _under_way.get(question)
        if answer is None or answer.done():
            answer = Future()
            answer.set_running_or_notify_cancel()  # One caller that gives up must not cancel it for the rest.
            # A daemon, so that it can't keep the process from ending.
            threading.Thread(target=_look_up, args=(question, answer), name="lookup", daemon=True).start()
            _under_way[question] = answer
        return await asyncio.wrap_future(answer)

    async def close(self) -> None:
        pass


def _look_up(question: _Question, answer: Future[list[ResolveResult]]) -> None:
    try:
        answer.set_result(_addresses(*question))
    except OSError as error:
        answer.set_exception(error)
    except UnicodeError:
        answer.set_exception(socket.gaierror(socket.EAI_NONAME, "not a valid host name"))


def _addresses(host: str, port: int, family: socket.AddressFamily) -> list[ResolveResult]:
    found = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM, flags=socket.AI_ADDRCONFIG)
    return [
        ResolveResult(
            hostname=host,
            host=socket.getnameinfo(address, socket.NI_NUMERICHOST)[0],
            port=port,
            family=its_family,
            proto=protocol,
            flags=socket.AI_NUMERICHOST | socket.AI_NUMERICSERV,
        )
        for its_family, _, protocol, _, address in found
    ]
