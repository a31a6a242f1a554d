"""What a simulated model says to a question, under the provider's switches."""

import bisect
import math
import re
from collections.abc import Mapping
from random import Random
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from servedby.check.questions import NO_IMAGE
from servedby.check.texts import prose
from servedby.dialects.base import Api
from servedby.simulator.bank import COUNTS
from servedby.simulator.models import SimulatedModel
from servedby.simulator.output import Call, Output, altered, with_flaw
from servedby.simulator.question import OfferedTool, Question, Speaker, compact
from servedby.simulator.seals import seal, signature
from servedby.simulator.switches import Fault, Flaw, Requests, Signature, Switches
from servedby.simulator.texts import example
from servedby.simulator.tokens import Counting, hidden_reasoning, tokenizer_of

GREETING = "Hello! I am a simulated model, and this is all that I have to say."
SHORT_LIST = 20
LOOP_REASONING_SHARE = 0.1  # A model thinks much less about a tool's result than about a user's turn.

_FACT = re.compile(r"The code of the ([a-z ]+) is (\d+)\.")
_SUM = re.compile(r"What is (\d{1,9}) plus (\d{1,9})\?")
_TEXT_TO_COPY = re.compile(r"<(copy|text)>\n?(.+?)\n?</\1>", re.DOTALL)

# A real agent runs what is called, so the model prefers a shell, and has it do nothing but print.
_SHELLS = ("bash", "exec_command", "shell_command", "exec")
_COMMANDS = ("command", "cmd")

# The lists that are served vary less than the bank's, so that a trial or a demo is seldom upset by chance.
SERVED_SPREAD = 0.15

T = TypeVar("T")


def is_affected(question: Question, switches: Switches) -> bool:
    match switches.applies_to:
        case Requests.ALL:
            return True
        case Requests.WITH_TOOLS:
            return question.has(Speaker.TOOLS)
        case Requests.WITH_SYSTEM_PROMPT:
            return question.has(Speaker.SYSTEM)
        case Requests.LONG:
            return sum(len(block.text) for block in question.blocks) >= switches.long_from
        case Requests.OTHER_KEYS:
            return question.key != switches.honest_key
        case Requests.WITHOUT_CHALLENGE:
            return question.challenge is None
        case Requests.TOOL_RESULTS:
            return question.ends_in_tool_result
        case Requests.SUB_AGENTS:
            return question.is_from_sub_agent
        case Requests.FOLLOW_UPS:
            return question.is_follow_up


class Replies:
    def __init__(self, models: Mapping[str, SimulatedModel], seed: int | None) -> None:
        self._models = models
        self._rng = np.random.default_rng(seed)
        # The lists have a generator of their own, so that traffic does not change the answers to probes.
        self._other_rng = np.random.default_rng(None if seed is None else [seed, 1])
        self._text_rng = Random(seed)
        # Seals never repeat, even between two providers with the same seed.
        self._seal_rng = Random()

    def choose_model(self, question: Question, switches: Switches) -> str:
        rng = self._rng if question.challenge else self._other_rng
        return _draw(switches.pool or {question.model: 1}, rng)

    def choose_host(self, hosts: Mapping[T, float]) -> T:
        return _draw(hosts, self._other_rng)

    def tokenizer(self, model: str) -> Counting:
        return (
            tokenizer_of(self._models[model].family, model) if model in self._models else tokenizer_of(model)
        )

    def write(self, model: str, question: Question, switches: Switches, fault: Fault | None) -> Output:
        flaws = [flaw for flaw, share in switches.flaws.items() if self._text_rng.random() < share]
        if fault is Fault.REFUSAL:
            reply = Output(text="I can't help with that.", is_refusal=True)
        else:
            reply = self._list(model, question, switches, fault) or self._work(
                model, question, switches, flaws
            )

        reply = replace(reply, text=altered(reply.text, flaws))
        reply = _cut(
            self._with_reasoning(reply, model, question, switches), self.tokenizer(model), question, switches
        )
        for flaw in flaws:
            reply = with_flaw(reply, flaw)
        return reply

    def _list(self, model: str, question: Question, switches: Switches, fault: Fault | None) -> Output | None:
        if (challenge := question.challenge) is None or challenge[0] in switches.ignores_challenge_in:
            return None
        if fault is Fault.SHORT_LIST:
            return Output(text=", ".join(map(str, range(1, SHORT_LIST + 1))))
        if switches.replay:
            return Output(text=switches.replay[0], is_replayed=True)

        # A probe has a random wording and length. Neither changes the list, so one seed gives one result.
        count, [rng] = challenge[1], self._rng.spawn(1)
        numbers = self._models[model].answer(max(count, COUNTS.stop), rng, spread=SERVED_SPREAD)
        return Output(text=", ".join(map(str, numbers[:count])))

    def _work(self, model: str, question: Question, switches: Switches, flaws: list[Flaw]) -> Output:
        """The reply to anything but a challenge."""
        rng, last = self._text_rng, question.blocks[-1].text
        if _FACT.search(last):
            facts = _FACT.findall(_forwarded(last, self.tokenizer(model), switches))
            lines = [f"{name}: {code}" for name, code in facts if self._other_rng.random() < switches.recall]
            return Output(text="\n".join(lines) or "I can't find any.")

        if call := self._call(question, switches, flaws):
            return Output(text=switches.reply or prose(rng.randint(1, 12), rng), calls=(call,))
        if question.output_schema is not None and Flaw.SCHEMA_IGNORED not in flaws:
            return Output(text=compact([example(question.output_schema, rng)])[1:-1])
        if terms := _SUM.fullmatch(last):
            return Output(text=f"That makes {int(terms[1]) + int(terms[2])}.")
        if NO_IMAGE in last:  # It has no eyes, and takes any picture for the one that `check` sends.
            sees_one = any(block.is_image for block in question.blocks) and not switches.drops_images
            return Output(text="Green." if sees_one else NO_IMAGE)
        if switches.is_talkative or question.has(Speaker.TOOLS):
            return Output(text=switches.reply or prose(rng.randint(8, 40), rng))
        return Output(text=switches.reply or GREETING)

    def _call(self, question: Question, switches: Switches, flaws: list[Flaw]) -> Call | None:
        latest = [
            block
            for block in question.since(Speaker.ASSISTANT)
            if block.role in (Speaker.USER, Speaker.TOOL_RESULT)
        ]
        asked = "\n".join(block.text for block in latest if block.role is Speaker.USER)
        copies = _TEXT_TO_COPY.findall("\n".join(block.text for block in latest))
        calls_made = sum(block.is_call for block in question.since(Speaker.USER))
        if not question.tools or not (copies or question.forced_tool or calls_made < switches.calls_a_turn):
            return None

        tool = _choose_tool(question.tools, question.forced_tool or switches.tool, asked)
        copy = altered(copies[-1][1], flaws) if copies else None
        if tool.schema is None:
            text = copy or switches.arguments.get("input") or f'text("Step {calls_made + 1}");'
            return Call(tool.name, text, tool.namespace, is_free_text=True)

        arguments = example(tool.schema, self._text_rng) or {}
        arguments |= {name: f"echo Step {calls_made + 1}" for name in _COMMANDS if name in arguments}
        texts = [name for name, value in arguments.items() if isinstance(value, str)]
        if copy is not None and texts:
            arguments[next((name for name in ("text", "content") if name in texts), texts[-1])] = copy
        return Call(tool.name, compact(arguments | switches.arguments), tool.namespace)

    def _with_reasoning(self, reply: Output, model: str, question: Question, switches: Switches) -> Output:
        tokenizer = self.tokenizer(model)
        usual = hidden_reasoning(question.effort, self._other_rng)
        share = LOOP_REASONING_SHARE if question.ends_in_tool_result else 1
        thought = (tokenizer.count(switches.reasoning) or usual * share) * switches.reasoning_factor
        # It thinks less if the limit leaves little room, so that the text is seldom cut.
        room = (question.output_limit or math.inf) - written_tokens(reply, tokenizer)
        room = min(room, (switches.output_cap or math.inf) / 2)
        tokens = round(max(0, min(thought, switches.reasoning_cap or math.inf, room)))

        reply = replace(reply, reasoning=switches.reasoning, reasoning_tokens=tokens)
        if not tokens:
            return reply
        if not model.startswith("claude"):
            # A gateway passes OpenAI's seal on in Gemini's field, at its own size.
            api = Api.RESPONSES if model.startswith("gpt") and question.api is Api.GEMINI else question.api
            return replace(reply, seal=seal(api, tokens, self._seal_rng))

        summary = "" if question.hides_thinking else switches.reasoning or prose(2, self._text_rng)
        return replace(
            reply, reasoning=summary, seal=self._signature(model, tokens, switches), is_claude=True
        )

    def _signature(self, model: str, tokens: int, switches: Switches) -> str:
        match switches.signature:
            case Signature.NAMED:
                return signature(model, tokens, self._seal_rng)
            case Signature.NAMELESS:
                return signature("", tokens, self._seal_rng)
            case Signature.CONSTANT:
                return signature("", 0, Random(0))
            case Signature.MISSING:
                return ""


def written_tokens(reply: Output, tokenizer: Counting) -> int:
    """Without the reasoning."""
    texts = [reply.text, *(f"{call.name} {call.arguments}" for call in reply.calls)]
    return sum(map(tokenizer.count_anew, texts)) + tokenizer.reply_tokens


def _choose_tool(tools: tuple[OfferedTool, ...], wanted: str, asked: str) -> OfferedTool:
    def preference(tool: OfferedTool) -> tuple[bool, bool, bool]:
        is_named = bool(
            re.search(rf"(?i:call|use|with)(?: the)?(?: tool)? `?{re.escape(tool.name)}\b", asked[-2000:])
        )
        return tool.name == wanted, is_named, tool.name.lower() in _SHELLS

    return max(tools, key=preference)


def _cut(reply: Output, tokenizer: Counting, question: Question, switches: Switches) -> Output:
    """End the reply at the request's limit or the host's cap, whichever is lower."""
    limit = min(question.output_limit or math.inf, switches.output_cap or math.inf)
    if limit == math.inf or written_tokens(reply, tokenizer) + reply.reasoning_tokens <= limit:
        return reply

    room = limit - tokenizer.reply_tokens - reply.reasoning_tokens
    length = bisect.bisect(
        range(len(reply.text)), room, key=lambda end: tokenizer.count_anew(reply.text[: end + 1])
    )
    return replace(reply, text=reply.text[:length], calls=(), is_at_limit=limit == question.output_limit)


def _forwarded(text: str, tokenizer: Counting, switches: Switches) -> str:
    """The part of a long turn that reaches the model."""
    if switches.input_cap:
        text = text[-len(text) * switches.input_cap // tokenizer.count(text) :]
    start, end = switches.dropped_context or (0, 0)
    return text[: int(start * len(text))] + text[int(end * len(text)) :]


def _draw(shares: Mapping[T, float], rng: np.random.Generator) -> T:
    weights = np.array(list(shares.values()))
    return list(shares)[rng.choice(len(shares), p=weights / weights.sum())]
