"""Who may change state, spend money or read answers."""

import base64
import binascii

from aiohttp import hdrs, web
from yarl import URL

from servedby.admin.context import PROXY
from servedby.config.values import Address
from servedby.errors import UserError

# A browser asks for a password when it sees this, and the token is that password.
_CHALLENGE = {"WWW-Authenticate": 'Basic realm="servedby: any user name, and the admin token as password"'}


def require_operator(request: web.Request) -> None:
    """Raise the HTTP error that explains why this request is not the operator's."""
    admin = request.app[PROXY].config.admin
    if _is_from_another_site(request):
        raise web.HTTPForbidden(text="another site's page may not make this call")

    try:
        token = admin.token.read()
    except UserError as error:
        raise web.HTTPServiceUnavailable(text=f"the admin token can't be read: {error}") from None

    if token is not None:
        if not token.matches(_offered_token(request)):
            raise web.HTTPUnauthorized(text="this call needs the admin token", headers=_CHALLENGE)
    # The Host header gives away a page whose own name was pointed at loopback (DNS rebinding).
    elif not (admin.listen.is_loopback and Address(_origin(f"//{request.host}")[0], 0).is_loopback):
        raise web.HTTPForbidden(text="away from loopback this call needs a token; set admin.token_env")


def is_operator(request: web.Request) -> bool:
    try:
        require_operator(request)
    except web.HTTPException:
        return False
    return True


def _is_from_another_site(request: web.Request) -> bool:
    """Following a link is harmless, since the other site can't read the page that it leads to."""
    if request.method == hdrs.METH_GET and request.headers.get("Sec-Fetch-Mode") == "navigate":
        return False
    if (site := request.headers.get("Sec-Fetch-Site")) is not None:
        return site not in ("same-origin", "none")

    origin = request.headers.get(hdrs.ORIGIN)
    return origin is not None and _origin(origin) != _origin(f"//{request.host}")


def _origin(url: str) -> tuple[str, int | None]:
    try:
        parsed = URL(url)
        return parsed.host or "", parsed.explicit_port
    except ValueError:
        return "", None


def _offered_token(request: web.Request) -> str:
    scheme, _, credentials = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
    if scheme.lower() != "basic":
        return credentials.strip()

    try:
        return base64.b64decode(credentials).decode().partition(":")[2]
    except (binascii.Error, ValueError):
        return ""
