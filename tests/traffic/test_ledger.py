import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from servedby.admin.traffic_metrics import traffic_metrics
from servedby.config.loading import load_config
from servedby.config.schema import Target
from servedby.traffic.ledger import MOST_MODELS, Ledger
from servedby.traffic.outcomes import RequestOutcome
from tests.traffic import samples
from tests.traffic.rig import MODEL, configuration, upstream_at
from tests.traffic.sockets import reply, request

UPSTREAMS = {"main": upstream_at("http://127.0.0.1")}


def scrape(ledger):
    families = text_string_to_metric_families("".join(traffic_metrics(ledger)))
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in families
        for sample in family.samples
    }


def test_junk_names_are_capped_and_cannot_crowd_out_a_target_even_a_later_one():
    ledger = Ledger(configuration(UPSTREAMS, [Target(model=MODEL)]))
    for number in range(10 * MOST_MODELS):
        ledger.tally("main", f"junk-{number}", accepted=True).requests["chat", RequestOutcome.OK] += 1
    assert len(ledger.tallies()) == MOST_MODELS + 2

    ledger.reconfigure(configuration(UPSTREAMS, [Target(model=MODEL), Target(model="later")]))

    for model in (MODEL, "later"):
        assert ledger.tally("main", model, accepted=False) is ledger.tallies()["main", model]


@pytest.mark.parametrize(
    ("model", "status"), [("sk-pasted-key", "404 Not Found"), ("x" * 101, "200 OK"), ("a\nb\x1b", "200 OK")]
)
async def test_a_name_that_is_refused_too_long_or_not_text_is_counted_as_other(rig, model, status):
    await rig.start()

    await rig.exchange(samples.ask("chat", model), reply(status=status))

    assert [name for _, name, _ in await rig.outcomes()] == ["other"]
    assert rig.ledger.unaudited() == []


async def test_a_model_with_traffic_and_no_target_comes_with_lines_that_audit_it(rig, tmp_path):
    await rig.start()
    await rig.exchange(samples.ask("messages", "1.10"), samples.whole_reply(samples.document("messages")))
    for ask in (samples.ask(), request("/v1/embeddings", b'{"model": "e"}')):
        await rig.exchange(ask, samples.whole_reply(samples.document()))

    [unaudited] = rig.ledger.unaudited()
    file = tmp_path / "servedby.yaml"
    file.write_text(
        yaml.dump({"upstreams": {"main": {"url": rig.upstream.url}}}) + "targets:\n" + unaudited.configuration
    )
    config = load_config(file)
    assert [(target.upstream, target.model, target.api) for target in config.targets] == [
        ("main", "1.10", "messages")
    ]

    await rig.plane.reconfigure(config)
    assert [model.model for model in rig.ledger.unaudited()] == [MODEL]


async def test_totals_are_handed_over_once_while_the_metrics_keep_counting(rig):
    await rig.start()
    assert scrape(rig.ledger)["servedby_requests_total", MODEL, "timeout", "chat", "main"] == 0

    for _ in range(2):
        await rig.exchange(samples.ask(), samples.streamed_reply(samples.events("chat")))
        assert [total.input_tokens for total in rig.ledger.take_totals().values()] == [11]
        assert rig.ledger.take_totals() == {}
    await rig.exchange(
        samples.ask("chat", 'say "hi" \\', b"x-api-key: other"), samples.whole_reply(samples.document())
    )

    metrics = scrape(rig.ledger)
    assert metrics["servedby_requests_total", MODEL, "ok", "chat", "main"] == 2
    assert metrics["servedby_tokens_total", "output", MODEL, "main"] == 14
    assert metrics["servedby_request_duration_seconds_bucket", "+Inf", MODEL, "main"] == 2
    assert metrics["servedby_time_to_first_token_seconds_count", MODEL, "main"] == 2
    assert metrics["servedby_unaudited_model_info", 'say "hi" \\', "main"] == 1
    assert metrics["servedby_foreign_key_info", "main"] == 1
    assert metrics["servedby_requests_in_flight",] == 0
