"""The admin token that the proxy generates when none is configured, and how the commands find it.

Coming from loopback proves nothing, since a reverse proxy on the same machine comes from there too. Being
able to read a private file in the data folder does.

A command need not know that folder, because the proxy names it when it refuses a call. Any server could
name a folder, so the proxy adds a proof that it has the token already. The proof covers a random challenge
from the command, so a server that takes the port of a stopped proxy can't replay it. It also covers the
address at which the proxy was reached, and the command sends the token only there. So a server that relays
the proof gains nothing, even at `[::1]` and the same port, which is where `localhost` may lead first.
"""

import hmac
import secrets
from pathlib import Path

from servedby.admin.documents import TokenHint
from servedby.config.values import Address
from servedby.files import os_errors, write_atomically
from servedby.secret import Secret, SecretSource

TOKEN_FILE = "admin-token"
CHALLENGE_HEADER = "Servedby-Challenge"


def generated_token(folder: Path) -> Secret:
    """The file is read on every use, so proxies in one folder share a token, and deleting it renews it."""
    file = folder / TOKEN_FILE
    with os_errors(file):
        if not file.exists():
            write_atomically(file, f"{secrets.token_urlsafe(32)}\n".encode())
    return _read(folder)


def token_hint(folder: Path, token: Secret, address: Address, challenge: str) -> TokenHint:
    return TokenHint(str(folder.absolute()), address.host, _proof(token, address, challenge))


def hinted_token(hint: TokenHint, address: Address, challenge: str) -> Secret | None:
    """None unless the server at this address has the token. Raises UserError if the file can't be read."""
    token = _read(Path(hint.folder))
    return token if _proof(token, address, challenge) == hint.proof else None


def _read(folder: Path) -> Secret:
    token = SecretSource(file=folder / TOKEN_FILE).read()
    assert token is not None  # Only a source with no file reads as None.
    return token


def _proof(token: Secret, address: Address, challenge: str) -> str:
    message = f"{address} {challenge}".encode(errors="replace")
    return hmac.new(token.reveal().encode(), message, "sha256").hexdigest()
