"""Who may change state, spend money or read answers."""

import base64
import binascii

from aiohttp import hdrs, web
from yarl import URL

from servedby.admin.context import PROXY
from servedby.admin.documents import TokenHint
from servedby.admin.token import CHALLENGE_HEADER, TOKEN_FILE, generated_token, token_hint
from servedby.config.schema import Config
from servedby.config.values import Address
from servedby.errors import UserError
from servedby.secret import Secret

# A browser asks for a password when it sees this, and the token is that password.
_ASK_FOR_PASSWORD = {
    "WWW-Authenticate": 'Basic realm="servedby: any user name, and the admin token as password"'
}


class NoToken(web.HTTPUnauthorized):
    def __init__(self, hint: TokenHint | None) -> None:
        where = f", which is in the file {TOKEN_FILE} in the proxy's data folder" if hint else ""
        super().__init__(text=f"this call needs the admin token{where}", headers=_ASK_FOR_PASSWORD)
        self.hint = hint


def admin_token(config: Config) -> Secret:
    return config.admin.token.read() or generated_token(config.data_dir)


def require_operator(request: web.Request) -> None:
    """Raise the HTTP error that explains why this request is not the operator's."""
    proxy = request.app[PROXY]
    if _is_from_another_site(request):
        raise web.HTTPForbidden(text="another site's page may not make this call")

    try:
        token = admin_token(proxy.config)
    except UserError as error:
        raise web.HTTPServiceUnavailable(text=f"there is no admin token: {error}") from None

    if token.matches(_offered_token(request)):
        return

    reached_at = request.get_extra_info("sockname")  # None once the client has hung up.
    if proxy.config.admin.token_env or proxy.config.admin.token_file or reached_at is None:
        raise NoToken(None)
    challenge = request.headers.get(CHALLENGE_HEADER, "")
    raise NoToken(token_hint(proxy.config.data_dir, token, Address(*reached_at[:2]), challenge))


def is_operator(request: web.Request) -> bool:
    try:
        require_operator(request)
    except web.HTTPException:
        return False
    return True


def _is_from_another_site(request: web.Request) -> bool:
    """Whether another site's page sent the request.

    A link is allowed, since that site can't read where it leads.
    """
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
