import contextlib
import io
import random
import zipfile

import pytest

from servedby.audit.journal import Methods
from servedby.errors import UserError
from servedby.evidence import archive
from servedby.evidence.archive import Archive, ArchiveWriter, file_name, new_zip


def small_archive():
    file = io.BytesIO()
    with new_zip(file) as zip_file:
        writer = ArchiveWriter(zip_file)
        writer.add("a.json", b"[1, 2, 3]" * 20)
        writer.seal("1.0", Methods(1, 1))
    return file.getvalue()


def with_member(name, data, compression=zipfile.ZIP_DEFLATED):
    file = io.BytesIO(small_archive())
    with zipfile.ZipFile(file, "a", compression, compresslevel=1) as zip_file:
        zip_file.writestr(name, data)
    return file.getvalue()


def only_manifest(text):
    file = io.BytesIO()
    with new_zip(file) as zip_file:
        zip_file.writestr("manifest.json", text)
    return file.getvalue()


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: b"", "not a zip"),
        (lambda: small_archive()[:-30], "not a zip"),
        (lambda: with_member("../outside", b"x"), r"\.\./outside: not in the manifest"),
        (lambda: with_member("a.json", b"[]"), "a.json: occurs twice"),
        (lambda: with_member("b.json", bytes(archive.MAX_JSON_BYTES + 1)), "b.json: inflates beyond"),
        (lambda: with_member("bomb", b"x", zipfile.ZIP_BZIP2), "bomb: compressed by a method other"),
        (lambda: b"PK\x01\x02" * 100_000, "limit of 10,000 members"),
        (lambda: only_manifest('{"schema": "other", "version": 1}'), "not that of a servedby"),
        (lambda: only_manifest('{"schema": "servedby-evidence", "version": 2}'), "format 2 .* upgrade"),
        (lambda: only_manifest('{"x": ' + "[" * 100_000), "manifest.json: "),
    ],
)
def test_a_bad_archive_is_refused_by_name(make, message):
    with pytest.raises(UserError, match=message):
        Archive(make())


def test_damage_at_any_byte_is_refused_or_harmless():
    intact, rng = small_archive(), random.Random(0)
    for index in range(len(intact)):
        for flip in (1, 0x80, rng.randrange(1, 256)):
            damaged = bytearray(intact)
            damaged[index] ^= flip
            with contextlib.suppress(UserError):
                assert Archive(bytes(damaged)).read("a.json") == b"[1, 2, 3]" * 20


def test_folders_that_a_zip_program_adds_do_no_harm():
    assert Archive(with_member("journal/", b"")).manifest.servedby == "1.0"


def test_nothing_is_written_that_could_not_be_read(monkeypatch):
    monkeypatch.setattr(archive, "MAX_JSON_BYTES", 100)
    with pytest.raises(UserError, match="choose a shorter period"):
        small_archive()


def test_a_targets_name_cannot_steer_the_file_name():
    assert file_name('../a/"b"\n', 0) == "evidence-a-b-19700101T000000Z.zip"
