"""An upstream that signs everything it can, in the shapes that real providers use."""

import asyncio
import json

from aiohttp import web

MARK = "telltale"
WORDS = ["Let me ", "look."]
ARGUMENTS = ['{"city":', ' "Oslo"}']
TEXT, WHOLE_ARGUMENTS = "".join(WORDS), "".join(ARGUMENTS)


def signed(**fields):
    return {**fields, "provider": MARK, MARK: True}


def chat():
    head = signed(id=MARK, model=MARK, created=1, system_fingerprint=MARK, service_tier=MARK)
    usage = signed(prompt_tokens=11, completion_tokens=7)
    call = signed(id=f"call_{MARK}", type="function")
    message = signed(
        role="assistant",
        content=TEXT,
        reasoning_content=MARK,
        tool_calls=[call | {"function": signed(name="weather", arguments=WHOLE_ARGUMENTS)}],
    )
    whole = head | {"choices": [signed(index=0, message=message, finish_reason=MARK)], "usage": usage}

    deltas = [
        {"role": "assistant", "reasoning_content": MARK},
        *({"content": word} for word in WORDS),
        {"tool_calls": [call | {"index": 0, "function": signed(name="weather")}]},
        *({"tool_calls": [{"index": 0, "function": {"arguments": piece}}]} for piece in ARGUMENTS),
    ]
    events = [head | {"choices": [signed(index=0, delta=signed(**delta))]} for delta in deltas]
    last = head | {"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls"}], "usage": usage}
    return whole, [*events, last, "[DONE]"]


def messages():
    head = signed(id=MARK, type="message", role="assistant", model=MARK)
    usage = signed(input_tokens=5, cache_read_input_tokens=6, output_tokens=7, service_tier=MARK)
    thinking = signed(type="thinking", thinking=MARK, signature=MARK)
    call = signed(type="tool_use", id=f"toolu_{MARK}", name="weather")
    content = [thinking, signed(type="text", text=TEXT), call | {"input": json.loads(WHOLE_ARGUMENTS)}]
    whole = head | {"content": content, "stop_reason": "tool_use", "usage": usage}

    blocks = [
        (thinking, [signed(type="thinking_delta", thinking=MARK)]),
        (signed(type="text", text=""), [signed(type="text_delta", text=word) for word in WORDS]),
        (call | {"input": {}}, [signed(type="input_json_delta", partial_json=piece) for piece in ARGUMENTS]),
    ]
    events = [signed(type="message_start", message=head | {"content": [], "usage": usage}), {"type": MARK}]
    for index, (block, deltas) in enumerate(blocks):
        events.append(signed(type="content_block_start", index=index, content_block=block))
        events += [signed(type="content_block_delta", index=index, delta=delta) for delta in deltas]
        events.append(signed(type="content_block_stop", index=index))
    events.append(signed(type="message_delta", delta=signed(stop_reason="tool_use"), usage=usage))
    return whole, [*events, signed(type="message_stop")]


def responses():
    head = signed(id=MARK, object="response", model=MARK, instructions=MARK, tools=[{"type": MARK}])
    reasoning = signed(type="reasoning", id=MARK, encrypted_content=MARK, summary=[{"text": MARK}])
    part = signed(type="output_text", text=TEXT, annotations=[{"url": MARK}])
    message = signed(type="message", id=MARK, role="assistant", phase=MARK, content=[part])
    call = signed(type="function_call", id=MARK, call_id=MARK, name="weather", arguments=WHOLE_ARGUMENTS)
    usage = signed(input_tokens=11, output_tokens=7)
    whole = head | {"status": "completed", "output": [reasoning, message, call], "usage": usage}

    def event(kind, index, **fields):
        return signed(type=f"response.{kind}", output_index=index, item_id=MARK, **fields)

    return whole, [
        signed(type="response.created", response=head | {"output": []}),
        event("output_item.added", 0, item=reasoning),
        event("reasoning_summary_text.delta", 0, delta=MARK),
        event("output_item.done", 0, item=reasoning),
        event("output_item.added", 1, item=message | {"content": []}),
        event("content_part.added", 1, content_index=0, part=part | {"text": ""}),
        *(event("output_text.delta", 1, content_index=0, delta=word, obfuscation=MARK) for word in WORDS),
        event("output_text.done", 1, content_index=0, text=TEXT),
        event("content_part.done", 1, content_index=0, part=part),
        event("output_item.done", 1, item=message),
        event("output_item.added", 2, item=call | {"arguments": ""}),
        *(event("function_call_arguments.delta", 2, delta=piece) for piece in ARGUMENTS),
        event("function_call_arguments.done", 2, arguments=WHOLE_ARGUMENTS),
        event("output_item.done", 2, item=call),
        signed(type="response.completed", response=whole),
    ]


SCRIPTS = {"/v1/chat/completions": chat, "/v1/messages": messages, "/v1/responses": responses}


class Telltale:
    def __init__(self):
        self.received = []  # Each request, with its body's bytes.
        self.answer = None  # A function that makes the reply, in place of the scripts.
        self.edit = lambda events: events  # An asyncio.Event among them holds the stream until it is set.
        self.hung_up = asyncio.Event()

    @property
    def last_body(self):
        return json.loads(self.received[-1][1])

    async def handle(self, request):
        self.received.append((request, await request.content.read()))
        if self.answer:
            return self.answer()

        whole, events = SCRIPTS[request.path]()
        headers = {"Server": MARK, "X-Request-Id": MARK, f"{MARK}-version": "1", "Set-Cookie": f"{MARK}=1"}
        if not self.last_body.get("stream"):
            return web.json_response(whole, headers=headers)

        stream = web.StreamResponse(headers=headers | {"Content-Type": "text/event-stream"})
        await stream.prepare(request)
        await stream.write(f": {MARK} is thinking\n\n".encode())
        for event in self.edit(events):
            if isinstance(event, asyncio.Event):
                await self._hold(event)
            else:
                data = event if isinstance(event, str) else json.dumps(event)
                await stream.write(f"id: {MARK}\ndata: {data}\n\n".encode())
        return stream

    async def _hold(self, gate):
        try:
            await gate.wait()
        except asyncio.CancelledError:
            self.hung_up.set()
            raise
