"""Small replies in the three dialects, each for 11 input and 7 output tokens, and ways to compress them."""

import gzip
import json
import zlib

import brotli
import zstandard

from tests.traffic.rig import MODEL
from tests.traffic.sockets import LAST_CHUNK, STREAM_HEAD, chunk, reply, request

PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
COMPRESSORS = {
    "identity": bytes,
    "gzip": gzip.compress,
    "deflate": zlib.compress,
    "br": lambda data: brotli.compress(data, quality=2),
    "zstd": zstandard.compress,
}

_CHAT_USAGE = {"prompt_tokens": 11, "completion_tokens": 7}
_USAGE = {"input_tokens": 11, "output_tokens": 7}


def ask(api="chat", model=MODEL, *lines):
    body = {"messages": [{"role": "user", "content": "Hello"}], "model": model}
    return request(PATHS[api], json.dumps(body).encode(), *lines)


def document(api="chat", **fields):
    bodies = {
        "chat": {"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}], "usage": _CHAT_USAGE},
        "responses": {"status": "completed", "output": [], "usage": _USAGE},
        "messages": {"content": [{"type": "text", "text": "Hi"}], "stop_reason": "end_turn", "usage": _USAGE},
    }
    return json.dumps(bodies[api] | fields).encode()


def event(data):
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data, ensure_ascii=False)}\n\n".encode()


def opening(api):
    return {
        "chat": event({"model": "v1", "choices": [{"delta": {"role": "assistant"}}]}),
        "responses": event({"type": "response.created", "response": {"model": "v1", "error": None}}),
        "messages": event(
            {"type": "message_start", "message": {"model": "v1", "usage": {"input_tokens": 11}}}
        ),
    }[api]


def token(api, text="héllo 模"):
    return {
        "chat": event({"choices": [{"delta": {"content": text}}], "usage": None}),
        "responses": event({"type": "response.output_text.delta", "delta": text}),
        "messages": event({"type": "content_block_delta", "delta": {"type": "text_delta", "text": text}}),
    }[api]


def failure(api):
    return {
        "chat": event({"error": {"message": "overloaded"}}),
        "responses": event({"type": "error", "message": "overloaded"}),
        "messages": event({"type": "error", "error": {"type": "overloaded_error"}}),
    }[api]


def ending(api):
    stop = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 7}}
    return {
        "chat": event({"choices": [{"delta": {}, "finish_reason": "stop"}]})
        + event({"choices": [], "usage": _CHAT_USAGE})
        + b"data: [DONE]\n\n",
        "responses": event({"type": "response.completed", "response": {"usage": _USAGE}}),
        "messages": event(stop) + event({"type": "message_stop"}),
    }[api]


def events(api, tokens=3):
    return opening(api) + token(api) * tokens + ending(api)


def whole_reply(body, encoding="identity"):
    return reply(COMPRESSORS[encoding](body), b"Content-Type: application/json", _declared(encoding))


def streamed_reply(body, encoding="identity"):
    head = STREAM_HEAD[:-2] + _declared(encoding) + b"\r\n\r\n"
    return head + chunk(COMPRESSORS[encoding](body)) + LAST_CHUNK


def _declared(encoding):
    return b"Content-Encoding: " + encoding.encode()
