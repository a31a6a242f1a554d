"""A bank's published site, built from given files and served on loopback, with switches for faults.

It serves from threads, so it suits synchronous tests, asynchronous ones and real processes alike::

    with Site({"unified_reference.jsonl": data}) as site:
        run("bank", "fetch", "--bank", site.url)
"""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import zstandard

PART_SIZE = 16 * 1024  # Small, so that even a test's bank has several parts.


def site_files(files, *, older_shape=False, part_size=PART_SIZE):
    """Map each path of the site to its bytes."""
    compressor = zstandard.ZstdCompressor(write_content_size=False)
    return stream_files(
        {name: compressor.compress(data) for name, data in files.items()}, older_shape, part_size
    )


def stream_files(streams, older_shape=False, part_size=PART_SIZE):
    paths, manifest = {}, {}
    for name, stream in streams.items():
        digest = hashlib.sha256(stream).hexdigest()[:16]
        parts = {
            f"{name}.{digest}.{index}.zst": stream[start : start + part_size]
            for index, start in enumerate(range(0, len(stream), part_size))
        }
        paths |= {f"chunks/{part}": data for part, data in parts.items()}
        manifest[name] = list(parts) if older_shape else {"parts": list(parts), "bytes": len(stream)}

    return paths | {"manifest.json": json.dumps(manifest).encode()}


class Site:
    """Set ``fault`` to one of:

    - ``"down"``: every request gets a 503.
    - ``"html"``: every request gets a web page, under a 200.
    - ``"corrupt"``: parts have a byte changed.
    - ``"truncated"``: the connection closes half-way through a part.
    - ``"stalled"``: a part stops half-way until the fault is cleared; ``stalled`` is set when one has.

    ``on_request(path)`` runs before each reply, and may call ``publish`` to redeploy in mid-fetch.
    """

    def __init__(self, files=None, **layout):
        self.fault = None
        self.on_request = lambda path: None
        self.requests = []
        self.stalled = threading.Event()
        self.publish(files or {}, **layout)

        self._closed = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.site = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/data/"

    def publish(self, files, **layout):
        self.paths = site_files(files, **layout)

    @property
    def part_requests(self):
        return [path for path in self.requests if path.startswith("chunks/")]

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def wait_out_stall(self):
        self.stalled.set()
        while self.fault == "stalled" and not self._closed.wait(0.02):
            pass


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        site = self.server.site
        path = self.path.partition("?")[0].removeprefix("/data/")
        site.requests.append(path)
        site.on_request(path)

        with contextlib.suppress(ConnectionError):
            if site.fault == "down":
                self._send(503, b"down for maintenance")
            elif site.fault == "html":
                self._send(200, b"<!doctype html><title>Welcome</title>")
            elif path not in site.paths:
                self._send(404, b"not found")
            else:
                self._send(200, site.paths[path], site.fault if path.startswith("chunks/") else None)

    def _send(self, status, body, fault=None):
        if fault == "corrupt":
            body = body[:-1] + bytes([body[-1] ^ 1])

        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()

        self.wfile.write(body[: len(body) // 2])
        if fault == "stalled":
            self.server.site.wait_out_stall()
        if fault != "truncated":
            self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *arguments):
        pass
