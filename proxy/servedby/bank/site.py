"""Fetching from the published site, or a mirror: a manifest, and each file as a zstd stream in parts."""

import asyncio
import hashlib
import re
from collections.abc import Callable, Collection, Sequence
from http import HTTPStatus

import aiohttp
import msgspec
from yarl import URL

from servedby.bank.file import BankFile, FileKind
from servedby.config.values import HttpUrl
from servedby.errors import UserError
from servedby.files import MIB, decode_json, decode_text
from servedby.http.client import BROKEN, ReplyBody, describe, environment_proxy, open_session

MANIFEST = "manifest.json"

MANIFEST_LIMIT = 1 * MIB
PART_LIMIT = 32 * MIB  # The site cuts at 4 MiB.
STREAM_LIMIT = 128 * MIB
MAX_PARTS = 1024

SILENCE_SECONDS = 20
DEADLINE_SECONDS = 900  # For the whole fetch, so that a very slow site can't hold it up for ever.
MAX_DEPLOYMENTS = 3  # How many manifests one fetch will follow.

# Bytes so far, and the total if the manifest states it.
OnProgress = Callable[[int, int | None], None]


class SiteUnavailable(UserError):
    """The site gave no usable answer, as opposed to one with bad content."""


class _Missing(SiteUnavailable):
    """The site answered 404."""


class _Listing(msgspec.Struct, frozen=True):
    parts: tuple[str, ...]
    size: int | None = msgspec.field(default=None, name="bytes")


_Manifest = dict[FileKind, _Listing]


def is_site(source: str) -> bool:
    return "://" in source


def site_url(source: str) -> URL:
    try:
        url = URL(HttpUrl.parse(source))
    except ValueError as error:
        raise UserError(f"the bank's source: {error}") from error
    return url.parent.with_query(url.query) if url.name == MANIFEST else url


def site_name(source: str) -> str:
    """The site as messages and the cache call it. A mirror's query may hold a token."""
    return str(site_url(source).with_query(None)).rstrip("/") + "/"


async def fetch_site(
    source: str,
    needed: Collection[FileKind],
    known: Sequence[BankFile] = (),
    on_progress: OnProgress | None = None,
) -> tuple[BankFile, ...]:
    """Return the site's files, verified. Those in ``known`` that are still current are not fetched again.

    A mirror may list a file that it lacks, which is an error only for a ``needed`` one.
    """
    proxy = environment_proxy(str(site_url(source)))
    try:
        async with (
            asyncio.timeout(DEADLINE_SECONDS),
            await open_session(
                proxy=proxy, connect_timeout=SILENCE_SECONDS, read_timeout=SILENCE_SECONDS
            ) as session,
        ):
            return await _Fetch(session, source, known, on_progress).files(needed)
    except TimeoutError as error:
        raise SiteUnavailable(f"{site_name(source)}: not finished after {DEADLINE_SECONDS} s") from error


class _Fetch:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        source: str,
        known: Sequence[BankFile],
        on_progress: OnProgress | None,
    ) -> None:
        self._session = session
        self._url = site_url(source)
        self._name = site_name(source)
        self._known = {file.kind: file for file in known}
        self._on_progress = on_progress or (lambda done, total: None)
        self._done = 0
        self._total: int | None = None

    async def files(self, needed: Collection[FileKind]) -> tuple[BankFile, ...]:
        """The site is redeployed in place, so a failure may only mean that the manifest is old."""
        manifest = await self._manifest()
        for _ in range(MAX_DEPLOYMENTS):
            try:
                return await self._listed_files(manifest, needed)
            except UserError:
                failed, manifest = manifest, await self._manifest()
                if manifest == failed:
                    raise
        raise UserError(f"{self._name}: the site keeps changing while it is read")

    async def _listed_files(self, manifest: _Manifest, needed: Collection[FileKind]) -> tuple[BankFile, ...]:
        sizes = [entry.size for entry in manifest.values()]
        self._done, self._total = 0, None if None in sizes else sum(filter(None, sizes))

        files = []
        for kind, entry in manifest.items():
            try:
                files.append(await self._file(kind, entry))
            except _Missing:
                if kind in needed or await self._manifest() != manifest:
                    raise
        return tuple(files)

    async def _manifest(self) -> _Manifest:
        name = self._name + MANIFEST
        text = decode_text(await self._get(MANIFEST, MANIFEST_LIMIT), name)
        listed = decode_json(text, dict[str, msgspec.Raw], f"{name}: not a bank's manifest")

        manifest = {}
        for kind in FileKind:
            if kind in listed:
                entry: _Listing | tuple[str, ...] = decode_json(
                    bytes(listed[kind]),
                    _Listing | tuple[str, ...],  # type: ignore[arg-type]
                    f"{name}: {kind}",
                )
                manifest[kind] = entry if isinstance(entry, _Listing) else _Listing(entry)
        return manifest

    async def _file(self, kind: FileKind, entry: _Listing) -> BankFile:
        name = self._name + kind
        digest = _stated_digest(kind, entry, self._name + MANIFEST)

        known = self._known.get(kind)
        if known is not None and await asyncio.to_thread(_has_digest, known.stream, digest):
            self._advance(len(known.stream))
            return known

        parts = bytearray()
        for part in entry.parts:
            parts += await self._get(f"chunks/{part}", PART_LIMIT, self._advance)
            if len(parts) > STREAM_LIMIT:
                raise UserError(f"{name}: its parts pass the limit of {STREAM_LIMIT // MIB} MiB")

        if not await asyncio.to_thread(_has_digest, stream := bytes(parts), digest):
            raise UserError(
                f"{name}: damaged: its parts do not have the SHA-256 digest {digest} that they state"
            )
        self._known[kind] = await asyncio.to_thread(BankFile.from_stream, kind, name, stream)
        return self._known[kind]

    async def _get(self, path: str, limit: int, on_bytes: Callable[[int], None] | None = None) -> bytes:
        name, body = self._name + path, bytearray()
        try:
            async with self._session.get((self._url / path).with_query(self._url.query)) as response:
                if response.status != HTTPStatus.OK:
                    failure = _Missing if response.status == HTTPStatus.NOT_FOUND else SiteUnavailable
                    raise failure(f"{name}: HTTP {response.status}")

                content = ReplyBody(response)
                while block := await content.read():
                    body += block
                    if len(body) > limit:
                        raise UserError(f"{name}: larger than the limit of {limit / MIB:g} MiB")
                    if on_bytes:
                        on_bytes(len(block))
        except BROKEN as error:
            raise SiteUnavailable(f"{name}: {describe(error)}") from error
        return bytes(body)

    def _advance(self, size: int) -> None:
        self._done += size
        self._on_progress(self._done, self._total)


def _stated_digest(kind: FileKind, entry: _Listing, manifest: str) -> str:
    """Check the parts' names, which are all that keeps a request inside the site's ``chunks`` folder."""
    if not 1 <= len(entry.parts) <= MAX_PARTS:
        raise UserError(f"{manifest}: {kind} has {len(entry.parts)} parts; expected 1 to {MAX_PARTS}")
    if (entry.size or 0) > STREAM_LIMIT:
        raise UserError(f"{manifest}: {kind} is larger than the limit of {STREAM_LIMIT // MIB} MiB")

    digests = set()
    for part in entry.parts:
        match = re.fullmatch(rf"{re.escape(kind)}\.([0-9a-f]{{16}})\.[0-9]+\.zst", part)
        if not match:
            raise UserError(f"{manifest}: {part!r:.120} is not of the form {kind}.DIGEST.INDEX.zst")
        digests.add(match[1])

    if len(digests) > 1:
        raise UserError(f"{manifest}: the parts of {kind} are from different revisions")
    return digests.pop()


def _has_digest(stream: bytes, digest: str) -> bool:
    return hashlib.sha256(stream).hexdigest().startswith(digest)
