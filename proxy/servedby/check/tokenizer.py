"""The tokenizer probe: about a dozen small requests, one after another."""

from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from servedby.errors import UserError
from servedby.fingerprint.tokenizer import (
    Probe,
    TokenCount,
    TokenizerBank,
    TokenizerRecord,
    TokenizerResult,
    identify,
    next_probe,
)
from servedby.probes.kinds.token_count import TokenCountProbe
from servedby.probes.result import Outcome
from servedby.probes.sender import Sender

DEFAULT_MAX_PROBES = 20
MOST_FAILURES = 3  # An endpoint may refuse one odd text. Several failures mean that it is failing.


async def count_input_tokens(sender: Sender, text: str) -> int | None:
    """None if the upstream reports no usage. Raises UserError if the request fails."""
    [result] = await sender.send([TokenCountProbe(text)])
    if result.outcome not in (Outcome.ACCEPTED, Outcome.REFUSAL):
        raise UserError(result.detail)
    return result.usage.input_tokens or None


class TokenizerProbe:
    """One run. ``record`` holds what has arrived at any moment, so a cancelled run can still be saved."""

    def __init__(self, bank: TokenizerBank, model: str) -> None:
        self.record = TokenizerRecord(model=model)
        self.error: str | None = None  # The last request that failed.
        self._bank = bank

    @property
    def result(self) -> TokenizerResult:
        return identify(self._bank, self.record)

    async def run(
        self, count_tokens: Callable[[str], Awaitable[int | None]], max_probes: int = DEFAULT_MAX_PROBES
    ) -> None:
        """Send at most ``max_probes`` requests, the two bare wrappers included. Failures go to ``error``."""

        async def count(probe: Probe | None) -> bool:
            try:
                tokens = await count_tokens(self._bank.message(probe))
            except UserError as error:
                self.error = str(error)
                return False

            if tokens:
                seen = TokenCount(probe.id if probe else None, tokens)
                self.record = replace(self.record, observations=(*self.record.observations, seen))
            return bool(tokens)

        if not await count(None):
            return

        failed: set[str] = set()
        for _ in range(max_probes - 2):
            probe = next_probe(self._bank, self.record, failed)
            if probe is None:
                break
            if not await count(probe):
                failed.add(probe.id)
            if len(failed) == MOST_FAILURES:
                return

        await count(None)
