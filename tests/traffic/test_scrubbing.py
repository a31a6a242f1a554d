import base64
import html
import json
from urllib.parse import quote

import pytest

from servedby.traffic.wire.scrubbing import Scrubber

KEY = "sk-proj-Zq7Lw2/Vb9+Kd4Tn8Rc1Hm5Xy3Pf6Gj0uEaS"

QUOTES = {
    "whole": KEY,
    "escaped by PHP": KEY.replace("/", "\\/"),
    "escaped twice": KEY.replace("/", "\\\\\\/").replace("+", "\\\\u002B"),
    "every character escaped": "".join(f"\\u{ord(each):04x}" for each in KEY),
    "in a URL": quote(quote(KEY, safe=""), safe=""),
    "in HTML": html.escape(KEY).replace("/", "&#x2F;").replace("+", "&#43;"),
    "cut short": KEY[:24],
    "its start alone": KEY[:12],
    "its end alone": KEY[-14:],
    "masked by OpenAI": KEY[:8] + "*" * 30 + KEY[-4:],
    "masked with dots": f"{KEY[:3]}...{KEY[-4:]}",
    "masked with an ellipsis": f"{KEY[:12]}\\u2026{KEY[-4:]}",
    "masked with letters": f"{KEY[:12]}xxxxxx{KEY[-4:]}",
    "masked up to its end": f"****{KEY[-4:]}",
    "masked after its start": f"{KEY[:13]}***",
}


def scrubbed(*pieces):
    scrubber = Scrubber([KEY])
    return b"".join(scrubber.body(piece, last=False) for piece in pieces) + scrubber.body(b"", last=True)


@pytest.mark.parametrize("form", QUOTES)
def test_a_quoted_key_is_hidden_wherever_the_reply_is_cut(form):
    text = f'{{"error": "Wrong key: {QUOTES[form]}. Get another."}}'.encode()

    for cut in range(len(text)):
        result = scrubbed(text[:cut], text[cut:])
        hidden = json.loads(result)["error"].removeprefix("Wrong key: ").removesuffix(". Get another.")
        assert (len(result), set(hidden.removeprefix("sk-proj-"))) == (len(text), {"*"})


@pytest.mark.parametrize("header", ["", "Bearer ", "x-api-key: ", "Authorization: Bearer "])
@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode])
@pytest.mark.parametrize("length", [None, -16])
def test_a_key_in_an_echoed_header_in_base64_is_hidden_whole_or_cut_short(header, encode, length):
    text = b'{"echo": "%b"}' % encode(f"{header}{KEY}\r\n".encode())[:length]

    for cut in range(len(text)):
        echo = json.loads(scrubbed(text[:cut], text[cut:]))["echo"]
        left = base64.urlsafe_b64decode(echo.replace("*", "A"))
        assert not any(KEY[at : at + 2].encode() in left[len(header) :] for at in range(len(KEY) - 1))


def test_an_answer_that_only_resembles_the_key_is_unchanged():
    text = b"Set **KEY** to sk-proj-... or sk-proj-xxxxxxxx, as in sk-proj-****abcd. ## Zq7 "
    text += base64.b64encode(b"sk-proj-abcd1234")

    assert scrubbed(text) == text


def test_a_long_word_is_not_held_for_ever_and_a_key_in_it_is_hidden():
    scrubber, word = Scrubber([KEY]), b"A" * 100_000

    first = scrubber.body(word + KEY[:9].encode(), last=False)
    rest = scrubber.body(KEY[9:].encode() + word, last=True)

    assert first
    assert first + rest == word + b"*" * len(KEY) + word
