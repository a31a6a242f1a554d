"""The tokenizer's count: a text is sent only to learn how many input tokens the upstream reports for it."""

from servedby.fingerprint.challenges import Challenge
from servedby.probes.kinds.base import ProbeAnswer, ProbeKind, ReplyText


class TokenCountProbe(ProbeKind):
    needs_text = False

    def __init__(self, text: str) -> None:
        super().__init__(Challenge("token-count", text, 0))

    def read(self, reply: ReplyText) -> ProbeAnswer:
        return ProbeAnswer(is_whole=True)
