"""Serves the runbooks, so that the link in an alert works wherever the status page does.

``runbooks.md`` here is a link to the manual's page. A wheel holds a copy.
"""

import asyncio
import functools
import re
import shlex
from importlib import resources
from itertools import pairwise

from aiohttp import web
from markdown_it import MarkdownIt
from markdown_it.token import Token

from servedby.admin.context import admin_url
from servedby.web.markup import render

# The manual's other pages are not served, so a link to one becomes its file's name.
_LINK_TO_MANUAL = re.compile(r"\[[^\]]+\]\(([\w-]+\.md)[^)]*\)")

routes = web.RouteTableDef()


@routes.get("/runbooks")
async def runbooks(request: web.Request) -> web.StreamResponse:
    sections, address = await asyncio.to_thread(_sections), shlex.quote(admin_url(request))
    text = render(__package__, "runbooks.html", root="./", status=None, sections=sections, address=address)
    return web.Response(text=text, content_type="text/html")


@functools.cache
def _sections() -> list[tuple[str, str]]:
    text = resources.files(__package__).joinpath("runbooks.md").read_text(encoding="utf-8")
    markdown = MarkdownIt("commonmark", {"html": False}).enable("table")

    sections = []
    for section in re.split(r"^#+ ", _LINK_TO_MANUAL.sub(r"`docs/\1`", text), flags=re.MULTILINE)[1:]:
        title, _, body = section.partition("\n")
        tokens = markdown.parse(body)
        _label_cells(tokens)
        sections.append((title, markdown.renderer.render(tokens, markdown.options, {})))
    return sections


def _label_cells(tokens: list[Token]) -> None:
    """On a phone, a table becomes a list, and each cell brings its column's heading."""
    headings: list[str] = []
    for token, following in pairwise(tokens):
        if token.type == "table_open":
            headings = []
        elif token.type == "th_open":
            headings.append(following.content)
        elif token.type == "td_open":
            token.attrSet("data-label", headings[0])
            headings = [*headings[1:], headings[0]]
