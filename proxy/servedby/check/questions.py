"""Two short questions beside the tool loop: one comes with an image, and one with a strict JSON schema.

The proxy's detectors judge their exchanges. But a reply counts against the provider only if the model has
answered what we asked, since a relay may send a notice of its own, or estimate the counts that it reports.
"""

import base64
import struct
import zlib
from abc import ABC, abstractmethod

from servedby.conversations.families import LEAST_IMAGE_TOKENS, family_of
from servedby.detectors.window import Sample
from servedby.dialects.base import Api, Json
from servedby.dialects.table import DIALECTS
from servedby.replies.result import Damage

IMAGE_SIDE = 768  # In pixels. Every provider bills this as a large picture.
NO_IMAGE = "NO IMAGE"

_SCHEMA = {"type": "object", "properties": {"sum": {"type": "integer"}}, "required": ["sum"]}


class SideQuestion(ABC):
    subject: str
    alarm: str  # The kind that its fault raises.
    success: str  # A sentence for that alarm's row.

    @abstractmethod
    def applies_to(self, model: str, api: Api) -> bool:
        """Whether the model's own vendor would honour it."""

    @abstractmethod
    def fill(self, api: Api, body: Json, number: int) -> Json:
        """Put it into a request with one user's turn. Each try has its own number, so no cache answers it."""

    @abstractmethod
    def is_honoured(self, sample: Sample, answer: str, number: int) -> bool | None:
        """None if the reply shows neither."""


class ImageQuestion(SideQuestion):
    subject = "a question about an image"
    alarm = "cut_context"
    success = "The model saw an image that we sent."

    def applies_to(self, model: str, api: Api) -> bool:
        return family_of(model).image > LEAST_IMAGE_TOKENS

    def fill(self, api: Api, body: Json, number: int) -> Json:
        text = f"Name the colour of picture {number} in one word. If you were given none, say {NO_IMAGE}."
        data = base64.b64encode(_green_square()).decode()
        url, source = f"data:image/png;base64,{data}", {"type": "base64", "media_type": "image/png"}
        parts: dict[Api, list[Json]] = {
            Api.CHAT: [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}],
            Api.RESPONSES: [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": text}],
            Api.MESSAGES: [
                {"type": "image", "source": source | {"data": data}},
                {"type": "text", "text": text},
            ],
            Api.GEMINI: [{"inlineData": {"mimeType": "image/png", "data": data}}, {"text": text}],
        }
        return _with_turn(
            api, body, {"role": "user", "parts" if api is Api.GEMINI else "content": parts[api]}
        )

    def is_honoured(self, sample: Sample, answer: str, number: int) -> bool | None:
        if "green" in answer.lower():
            return True
        is_unbilled = sample.counts.input is not None and sample.counts.input.is_cut
        return False if is_unbilled and answer.upper().lstrip("* \n").startswith(NO_IMAGE) else None


class SchemaQuestion(SideQuestion):
    subject = "a question with a JSON schema"
    alarm = "unusable_replies"
    success = "A reply kept to a strict JSON schema."

    def applies_to(self, model: str, api: Api) -> bool:
        """Anthropic promises a schema only in its own API."""
        return ("claude" in model.lower()) == (api is Api.MESSAGES)

    def fill(self, api: Api, body: Json, number: int) -> Json:
        form = {"schema": _SCHEMA | {"additionalProperties": False}}
        named = form | {"name": "answer", "strict": True}
        fields: dict[Api, Json] = {
            Api.CHAT: {"response_format": {"type": "json_schema", "json_schema": named}},
            Api.RESPONSES: {"text": {"format": {"type": "json_schema"} | named}},
            Api.MESSAGES: {"output_config": {"format": {"type": "json_schema"} | form}},
            Api.GEMINI: {
                "generationConfig": {"responseMimeType": "application/json", "responseJsonSchema": _SCHEMA}
            },
        }
        body = body | {name: body.get(name, {}) | value for name, value in fields[api].items()}
        return _with_turn(api, body, DIALECTS[api].new_turn(f"What is {number} plus {number}?"))

    def is_honoured(self, sample: Sample, answer: str, number: int) -> bool | None:
        if sample.reply.damage is Damage.OFF_SCHEMA:
            return False if str(2 * number) in answer else None
        return True if sample.reply.must_fit_schema and not sample.reply.damage else None


QUESTIONS = (ImageQuestion(), SchemaQuestion())


def _with_turn(api: Api, body: Json, turn: Json) -> Json:
    field = DIALECTS[api].turns_field
    return body | {field: [*body[field][:-1], turn]}


def _green_square() -> bytes:
    """A PNG file with one bit for each pixel, and a palette of one colour."""
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", IMAGE_SIDE, IMAGE_SIDE, 1, 3, 0, 0, 0),
        b"PLTE": bytes((0, 160, 0)),
        b"IDAT": zlib.compress(bytes((1 + IMAGE_SIDE // 8) * IMAGE_SIDE)),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in chunks.items()
    )
