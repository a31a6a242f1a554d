"""HTTP over bare sockets, because a client library would hide the very bytes that these tests are about."""

import asyncio
import socket
import struct
from dataclasses import dataclass

PATIENCE = 30
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
LAST_CHUNK = b"0\r\n\r\n"


@dataclass
class Message:
    head: bytes
    body: bytes = b""

    @property
    def first_line(self):
        return self.head.split(b"\r\n")[0].decode(errors="replace")

    @property
    def status(self):
        return int(self.first_line.split()[1])

    @property
    def lines(self):
        return self.head.split(b"\r\n")[1:-2]

    def header(self, name):
        start = name.lower().encode() + b": "
        return next(
            (line[len(start) :].decode() for line in self.lines if line.lower().startswith(start)), None
        )


class Peer:
    """Either end of a connection."""

    def __init__(self, reader, writer):
        self.reader = reader
        self.writer = writer

    def send(self, data):
        self.writer.write(data)

    async def read(self, count):
        return await soon(self.reader.readexactly(count))

    async def read_head(self):
        return Message(await soon(self.reader.readuntil(b"\r\n\r\n")))

    async def read_chunk(self):
        size = int(await soon(self.reader.readuntil(b"\r\n")), 16)
        return (await self.read(size + 2))[:-2]

    async def read_message(self):
        message = await self.read_head()
        if message.header("Transfer-Encoding"):
            chunks = []
            while piece := await self.read_chunk():
                chunks.append(piece)
            message.body = b"".join(chunks)
        else:
            message.body = await self.read(int(message.header("Content-Length") or 0))
        return message

    async def read_to_end(self):
        return await soon(self.reader.read())

    async def is_hung_up(self):
        try:
            await self.read_to_end()
        except ConnectionError:
            return True
        return self.reader.at_eof()

    def close(self):
        self.writer.close()

    def reset(self):
        linger = struct.pack("ii", 1, 0)
        self.writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        self.writer.transport.abort()


class Server:
    """Hands each connection to the test, which then plays the upstream's part line by line."""

    def __init__(self):
        self.peers = []
        self._waiting = asyncio.Queue()

    async def start(self, tls=None):
        self._server = await asyncio.start_server(
            self._connected, "127.0.0.1", 0, ssl=tls, limit=2**18, backlog=1024
        )
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        return self

    async def accept(self):
        return await soon(self._waiting.get())

    def stop(self):
        self._server.close()
        for peer in self.peers:
            if not peer.writer.is_closing():
                peer.writer.transport.abort()

    def _connected(self, reader, writer):
        self.peers.append(Peer(reader, writer))
        self._waiting.put_nowait(self.peers[-1])


def request(target="/v1/chat/completions", body=b"", *lines, method="POST"):
    length = [b"Content-Length: %d" % len(body)] if body else []
    first_line = f"{method} {target} HTTP/1.1".encode()
    return b"\r\n".join([first_line, b"Host: proxy", *lines, *length, b"", body])


def reply(body=b"", *lines, status="200 OK"):
    first_line = f"HTTP/1.1 {status}".encode()
    return b"\r\n".join([first_line, *lines, b"Content-Length: %d" % len(body), b"", body])


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


async def soon(awaitable):
    async with asyncio.timeout(PATIENCE):
        return await awaitable


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.005)


async def write_until_stalled(peer, piece, most):
    """How many bytes went out before the other end stopped taking them."""
    written = 0
    while written < most:
        peer.send(piece)
        written += len(piece)
        try:
            await asyncio.wait_for(peer.writer.drain(), 0.3)
        except TimeoutError:
            break
    return written
