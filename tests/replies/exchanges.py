"""Small made-up exchanges, and a way to check them."""

import json

from servedby.dialects.base import Api
from servedby.dialects.prompt import read_prompt
from servedby.dialects.reader import read_reply
from servedby.dialects.table import DIALECTS
from servedby.replies.check import check_reply

SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "text": {"type": "string"}},
    "required": ["path", "text"],
}
ARGUMENTS = '{"path": "a.txt", "text": "Beans"}'
QUESTION = [{"role": "user", "content": "Please make a note."}]
AFTER_A_RESULT = [*QUESTION, {"role": "tool", "tool_call_id": "1", "content": "Saved."}]


def checked(api, request, body):
    dialect = DIALECTS[Api(api)]
    body = body if isinstance(body, str | bytes) else json.dumps(body)
    request = request if isinstance(request, bytes) else json.dumps(request).encode()
    reply = read_reply(dialect, body.encode() if isinstance(body, str) else body)
    return check_reply(read_prompt(dialect, request), reply)


def offering(schema=SCHEMA):
    return [{"type": "function", "function": {"name": "save", "parameters": schema}}]


def chat(text="", *, calls=(), finish="stop", tokens=5, message=None, **request):
    """``calls`` are pairs of a name and its arguments."""
    made = [
        {"id": f"call_{number}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for number, (name, arguments) in enumerate(calls)
    ]
    message = {"role": "assistant", "content": text, "tool_calls": made} | (message or {})
    body = {
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
        "usage": {"prompt_tokens": 10, "completion_tokens": tokens},
    }
    return checked("chat", {"model": "m", "messages": QUESTION} | request, body)


def streamed(pieces):
    deltas = [*({"delta": {"content": piece}} for piece in pieces), {"delta": {}, "finish_reason": "stop"}]
    body = "".join(f"data: {json.dumps({'choices': [{'index': 0} | each]})}\n\n" for each in deltas)
    return checked("chat", {"model": "m", "messages": QUESTION}, body + "data: [DONE]\n\n")
