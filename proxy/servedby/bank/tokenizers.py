"""Reading ``tokenizer_bank.json``."""

from pathlib import Path

from servedby.bank.file import SIZE_LIMITS, FileKind
from servedby.bank.loader import Loader
from servedby.bank.schema import check_schema
from servedby.config.schema import BankSettings
from servedby.files import decode_json, decode_text, read_bytes
from servedby.fingerprint.tokenizer import TokenizerBank

SCHEMA = "tokenizer-bank-v1"


async def load_tokenizer_bank(
    settings: BankSettings, data_dir: Path, path: Path | None = None
) -> TokenizerBank | None:
    """The bank at ``path``, or else the source's own. Many sources have none."""
    if path is not None:
        return read_tokenizer_bank(read_bytes(path, SIZE_LIMITS[FileKind.TOKENIZERS]), str(path))

    file = await Loader(settings, data_dir).published_file(FileKind.TOKENIZERS)
    return read_tokenizer_bank(file.open().read(), file.name) if file else None


def read_tokenizer_bank(data: bytes, name: str) -> TokenizerBank:
    text = decode_text(data, name)
    check_schema(text, SCHEMA, name)
    return decode_json(text, TokenizerBank, f"{name}: damaged")
