import json

import pytest

from servedby.dialects.base import Api
from servedby.dialects.reader import read_reply
from servedby.dialects.shape import MOST_USAGE_FIELDS, Shape
from servedby.dialects.table import DIALECTS

PARTS = [{"type": "output_text", "text": "7"}]
REPLIES = {
    Api.CHAT: {"model": "m", "choices": [{"message": {"content": "7"}}]},
    Api.RESPONSES: {"model": "m", "output": [{"type": "message", "content": PARTS}]},
    Api.MESSAGES: {"model": "m", "content": [{"type": "text", "text": "7"}]},
}
EVENTS = {
    Api.CHAT: {"choices": [{"delta": {"content": "7"}}]},
    Api.RESPONSES: {"type": "response.output_text.delta", "delta": "7"},
    Api.MESSAGES: {"type": "content_block_delta", "delta": {"type": "text_delta", "text": "7"}},
}


@pytest.mark.parametrize("envelope", [None, "data", "result"])
@pytest.mark.parametrize("answered", REPLIES)
@pytest.mark.parametrize("asked", Api)
def test_a_reply_is_read_in_any_dialect_and_envelope(asked, answered, envelope):
    def wrapped(document):
        return json.dumps({"success": True, envelope: document} if envelope else document).encode()

    stream = b"data: %b\n\n" % wrapped(EVENTS[answered]) * 20 + b"data: [DONE]\n\n"

    for body, text in ((wrapped(REPLIES[answered]), "7"), (stream, "7" * 20)):
        reply = read_reply(DIALECTS[asked], body)
        assert (reply.text, reply.api, reply.has_ended, reply.is_malformed) == (text, answered, True, False)
        assert reply.is_foreign == (asked is not answered or envelope is not None)


def test_a_shape_keeps_the_form_of_an_id_and_a_few_plain_field_names():
    names = ["sk-secret key", "x" * 500, "cache_5_m_tokens", *(f"field{n}" for n in range(50))]

    shape = Shape.of(Api.MESSAGES, False, "msg_bdrk_01AbCdEf", names)

    assert (shape.id_prefix, shape.id_length) == ("msg_bdrk_", 8)
    assert shape.usage_fields[0] == "cache_5_m_tokens"
    assert len(shape.usage_fields) == MOST_USAGE_FIELDS
    assert all(name.startswith("field") for name in shape.usage_fields[1:])
