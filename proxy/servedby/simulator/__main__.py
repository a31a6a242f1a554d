"""``python -m servedby.simulator``: the simulated provider as a process, with its bank as a site."""

import asyncio
import hashlib
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer
import zstandard
from aiohttp import web

from servedby.config.values import Address
from servedby.errors import UserError
from servedby.files import os_errors, write_atomically
from servedby.simulator.bank import reference_file
from servedby.simulator.models import MODELS, STAND_INS
from servedby.simulator.provider import Provider

BANK_FILE = "unified_reference.jsonl"


def add_bank_site(app: web.Application, reference: bytes) -> None:
    """Serve a reference file below ``/bank/``, laid out like the published site."""
    part = zstandard.compress(reference)
    name = f"{BANK_FILE}.{hashlib.sha256(part).hexdigest()[:16]}.0.zst"

    async def manifest(request: web.Request) -> web.Response:
        return web.json_response({BANK_FILE: {"parts": [name], "bytes": len(part)}})

    async def chunk(request: web.Request) -> web.Response:
        return web.Response(body=part)

    app.router.add_get("/bank/manifest.json", manifest)
    app.router.add_get(f"/bank/chunks/{name}", chunk)


async def _serve(provider: Provider, address: Address) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)

    with os_errors(f"cannot listen on {address}"):
        await provider.start(address)

    print(f"Simulated provider at {provider.url} with its bank at {provider.origin}/bank/", flush=True)
    await stopping.wait()
    await provider.stop()


def main(
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Port 0 takes any free one.")
    ] = "127.0.0.1:8081",
    seed: Annotated[int | None, typer.Option(min=0, help="Give the same answers on every run.")] = None,
    write_bank: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help=f"Write {BANK_FILE} there, and exit.")
    ] = None,
) -> None:
    """Serve simulated models in every dialect. POST /simulator changes how they behave."""
    try:
        address = Address.parse(listen)
    except ValueError as error:
        raise UserError(f"--listen: {error}") from error

    reference = reference_file(MODELS | STAND_INS)
    if write_bank is not None:
        write_atomically(write_bank / BANK_FILE, reference)
        (write_bank / BANK_FILE).chmod(0o644)  # For a proxy that runs as another user.
        return

    provider = Provider(MODELS | STAND_INS, seed=seed)
    add_bank_site(provider.app, reference)
    asyncio.run(_serve(provider, address))


if __name__ == "__main__":
    try:
        typer.run(main)
    except UserError as error:
        sys.exit(f"error: {error}")
