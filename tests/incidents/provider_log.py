"""The simulated provider's own account of what it answered and billed, to hold ours against."""

from typing import NamedTuple

from servedby.simulator.billing import Bill
from servedby.simulator.provider import Provider
from tests.support.serving import MODEL

PRICE = {"input": 3000, "output": 15_000, "cached_input": 300, "cache_write": 3750}


class Billed(NamedTuple):
    answered_by: str
    is_probe: bool
    usage: Bill

    @property
    def cost(self):
        counts = (self.usage.new_input, self.usage.output, self.usage.cache_read, self.usage.cache_write)
        return sum(tokens * price for tokens, price in zip(counts, PRICE.values(), strict=True)) / 1e6


class LoggingProvider(Provider):
    def __init__(self):
        super().__init__()
        self.log, bill = [], self._billing.usage

        def logged(model, tokenizer, host, question, *more):
            usage = bill(model, tokenizer, host, question, *more)
            self.log.append(Billed(model, question.challenge is not None, usage))
            return usage

        self._billing.usage = logged

    def wrongly_served(self):
        """The true figures for an incident's ranges."""
        wrong = [each for each in self.log if each.answered_by != MODEL and not each.is_probe]
        return {
            "requests": len(wrong),
            "input_tokens": sum(each.usage.input for each in wrong),
            "output_tokens": sum(each.usage.output for each in wrong),
            "cost": sum(each.cost for each in wrong),
        }
