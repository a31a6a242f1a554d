"""What the Prometheus rules read."""

from servedby.admin.metrics import alert_metrics, target_metrics
from servedby.detectors.verdict import TrafficState, Verdict
from tests.alerts.replica import Replica, page, ticket
from tests.support.serving import Metrics


def samples(families, name, *labels):
    return {
        tuple(sample.labels[label] for label in labels): sample.value
        for sample in Metrics("".join(families)).series(name, target="flagship")
    }


async def test_a_traffic_page_is_exported_with_its_topic_its_state_and_the_ticket_that_it_covers(tmp_path):
    async with Replica(tmp_path) as replica:
        verdict = Verdict(traffic=TrafficState.DIVERGES)
        await replica.raises(page("follow_up"), ticket("other_route"), verdict=verdict)
        await replica.statuses.refresh()
        views = replica.statuses.views()

    assert samples(alert_metrics([], views), "servedby_alert", "rule", "kind", "topic") == {
        ("ServedbyModelChanged", "", "traffic"): 1,
        ("ServedbyLesserSignal", "other_route", "traffic"): 0,
    }
    assert samples(
        target_metrics(replica.statuses.config, views, None), "servedby_traffic_state", "state"
    ) == {(state,): state == "diverges" for state in ("unchecked", "consistent", "verified", "diverges")}
