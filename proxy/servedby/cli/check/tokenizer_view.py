"""The tokenizer probe's block in the output of ``servedby check``."""

from collections.abc import Iterator

from servedby.cli.shared.terminal import out, print_result
from servedby.fingerprint.tokenizer import Claim, ClassMatch, TokenizerFinding, TokenizerResult

MOST_CLASSES_SHOWN = 5

_NO_BANK = "There is no tokenizer bank: the bank's source has none. Give one with --tokenizer-bank FILE."
_CAVEAT = "A relay that estimates usage shows its own tokenizer, so this never changes the ranking."

_NO_RESULT = {
    TokenizerFinding.NO_USAGE: "The endpoint reports no usage, so its tokenizer can't be identified.",
    TokenizerFinding.CONSTANT_USAGE: "The endpoint counts the same for every text, so its usage is made up.",
    TokenizerFinding.INCOMPLETE: "No probe of this tokenizer bank was counted, so there is no result.",
}


def print_tokenizer(result: TokenizerResult | None, error: str | None = None) -> None:
    """``result`` is None when there is no tokenizer bank. ``error`` is a request that failed."""
    out.print("Tokenizer", style="bold")
    for line in _lines(result, error):
        print_result(f"  {line}")


def _lines(result: TokenizerResult | None, error: str | None) -> Iterator[str]:
    if error:
        yield f"A request failed: {error}"

    if result is None:
        yield _NO_BANK
    elif result.finding not in _NO_RESULT:
        yield from (_finding(result), _claim(result), _hidden_input(result), _CAVEAT)
    elif not error:
        yield _NO_RESULT[result.finding]


def _finding(result: TokenizerResult) -> str:
    names = " or ".join(map(_name, result.classes[:MOST_CLASSES_SHOWN]))
    if (others := len(result.classes) - MOST_CLASSES_SHOWN) > 0:
        names += f" or {others} more"

    lead = {TokenizerFinding.EXACT: "Matches", TokenizerFinding.NEAR: "Close to"}.get(
        result.finding, "Not in the bank. Nearest is"
    )
    return f"{lead} {names}: {result.classes[0].agreeing} of {result.probes} counts agree."


def _name(match: ClassMatch) -> str:
    detail = ", ".join(filter(None, (match.lab_name, match.series)))
    return f"{match.id} ({detail})" if detail else match.id


def _claim(result: TokenizerResult) -> str:
    claimed = " or ".join(result.claimed_classes)
    return {
        Claim.CONSISTENT: "That is the tokenizer that this model should have.",
        Claim.INCONSISTENT: f"That is not the tokenizer that this model should have, which is {claimed}.",
        Claim.UNDECIDED: f"This model should have {claimed}; these counts neither confirm nor rule that out.",
        Claim.UNPUBLISHED: "This model's own tokenizer is not published, so it can't be checked.",
        Claim.UNLISTED: "The tokenizer bank does not list this model's name.",
    }[result.claim]


def _hidden_input(result: TokenizerResult) -> str:
    least, most = min(result.wrapper_tokens), max(result.wrapper_tokens)
    if result.hidden_varies:
        return f"Hidden input varies: one message counted {least} and {most} tokens, which blurs the match."

    amount = f"about {result.hidden_tokens} tokens" if result.hidden_tokens else "none beyond a chat template"
    times = "once, so whether it varies is not known" if result.hidden_varies is None else "both times"
    return f"Hidden input: {amount}. The bare message counted {most} tokens {times}."
