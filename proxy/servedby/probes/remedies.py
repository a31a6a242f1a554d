"""What an operator can do about a failed probe."""

import re

from servedby.probes.result import Outcome

_WRONG_API = "Set the target's `api` to one that the upstream offers for this model, and check its `url`."
_WRONG_MODEL = "Check the target's `model` against the names that the upstream lists for this key."
_NO_CREDIT = "Add credit to the account of the probe key, or raise its quota."
_UNKNOWN = "Correct what the message names. The proxy's log may say more."

_BY_OUTCOME: dict[str, str] = {
    Outcome.SHORT_LIST: "The model wrote too few numbers. If that goes on, raise `reasoning_effort`.",
    Outcome.DRAFT: (
        "The model's reasoning is mixed into its answer. Have the upstream keep the two apart "
        "(turn on the server's reasoning parser), or set `early_stop: false`."
    ),
    Outcome.DAMAGED: "The host garbles or loses what the model writes. Report it, or use another host.",
    Outcome.REFUSAL: "If the model goes on refusing, give it other wordings with `challenges`.",
    Outcome.CUT_OFF: "Look for a limit on output or time at the upstream, or lower `reasoning_effort`.",
    Outcome.UPSTREAM_ERROR: "The upstream reported this error itself. If it lasts, ask the provider.",
    Outcome.MALFORMED: _WRONG_API,
    Outcome.TOO_LARGE: "Check that the upstream's `url` leads to a model's API.",
    Outcome.UNAUTHORIZED: (
        "Check that the probe key is valid at this upstream, and may use this model. "
        "Give it with no quotes or `Bearer`."
    ),
    Outcome.RATE_LIMITED: "Probes wait and try again. If this lasts, lengthen `interval` or use another key.",
    Outcome.SERVER_ERROR: "The fault is at the provider. Look at its status page; probes will try again.",
    Outcome.HTTP_ERROR: "Check the upstream's `url`, and the target's `api`, `reasoning_effort` and `body`.",
    Outcome.TIMEOUT: "Check that the upstream is up. If the model is only slow, raise `timeout`.",
    Outcome.TRANSPORT: "Check the upstream's `url`, and that this machine can reach it.",
    Outcome.NOT_SENT: "The upstream asked for a pause. Probes go on when it ends.",
}

# Providers share no error codes, and relays report a missing model under any status, so their words decide.
# The first pattern that fits wins: a 404 that names a model is not about the path.
_BY_WORDS = (
    (r"HTTP 402|insufficient.(quota|balance|credit|funds)|your current quota|credit balance", _NO_CREDIT),
    (r"not a chat model|(only|not) supported (in|on|by|for) .*(v1/|endpoint|api\b)", _WRONG_API),
    (
        r"(unknown|invalid|no|no such|not a valid|unsupported) model|model.not.found|no available channel"
        r"|\bmodels?\b.*(not found|not exist)|HTTP 404: .*\bmodel\b",
        _WRONG_MODEL,
    ),
    (r"HTTP 40[45]", _WRONG_API),
    (r"TLS certificate", "If a private authority signed it, name that in the upstream's `ca_file`."),
)


def remedy(failure: str) -> str:
    """``failure`` is ``OUTCOME: detail``, or the reason why no probe could be sent."""
    outcome = failure.partition(":")[0]
    if outcome not in _BY_OUTCOME:
        return _UNKNOWN

    fitting = (text for pattern, text in _BY_WORDS if re.search(pattern, failure, re.IGNORECASE))
    return next(fitting, _BY_OUTCOME[outcome])
