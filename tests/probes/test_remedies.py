import pytest

from servedby.probes.remedies import remedy
from servedby.probes.result import Outcome


@pytest.mark.parametrize(
    ("failure", "words"),
    [
        ("unauthorized: HTTP 401: Incorrect API key provided", "probe key is valid"),
        ("transport: the connection failed: Connection refused", "can reach it"),
        ("transport: its TLS certificate is not trusted", "`ca_file`"),
        ("http_error: HTTP 404: The model `gpt-x` does not exist or you do not have access", "`model`"),
        ("http_error: HTTP 404: model: claude-x", "`model`"),
        ("http_error: HTTP 404: models/gemini-x is not found for API version v1beta", "`model`"),
        ("http_error: HTTP 400: vendor/x is not a valid model ID", "`model`"),
        ("server_error: HTTP 503: No available channel for model x under group default", "`model`"),
        ("http_error: HTTP 404: This model is only supported in v1/responses", "Set the target's `api`"),
        ("http_error: HTTP 404: a web page", "Set the target's `api`"),
        ("malformed: the reply is not JSON of the messages API", "Set the target's `api`"),
        ("rate_limited: HTTP 429: You exceeded your current quota", "Add credit"),
        ("rate_limited: HTTP 429: slow down", "`interval`"),
        ("draft: the list can't be told from a draft in the model's reasoning", "keep the two apart"),
        ("cannot read model.key: file not found", "what the message names"),
    ],
)
def test_each_cause_has_its_own_remedy(failure, words):
    assert words in remedy(failure)


def test_every_outcome_has_a_remedy():
    assert [each for each in Outcome if remedy(each) == remedy("something else")] == [Outcome.ACCEPTED]
