"""The shipped grouping and inhibition, in a real Alertmanager."""

from tests.support.prometheus import Alertmanager
from tests.support.waiting import eventually
from tests.support.webhook import Webhook


def alert(name, job, severity="ticket", **labels):
    return {"alertname": f"Servedby{name}", "job": job, "severity": severity, **labels}


# Each job is one event: the incidents that people should hear of, then the alerts that those cover.
INCIDENTS = [
    [alert("ModelChanged", "swap", "page", target="a")],
    [alert("LesserSignal", "swap", target="bystander", kind="input_tokens")],
    [alert("ModelShifted", "twin", target="a")],
    [alert("LesserSignal", "twin", target="a", kind="cached_answers")],
    [alert("ProbesFailing", "bad key", target=target, upstream="main") for target in "abc"],
    [alert("LesserSignal", "new bank", target=target, kind="bank_changed_verdict") for target in "abc"],
    [alert("ForwardingErrors", "outage", upstream="main")],
    [alert("ProbesFailing", "outage", target="b", upstream="other")],
    [alert("DatabaseDown", "database")],
    [alert("Down", "crash", "page")],
    [alert("ModelChanged", "crash", "page", target="a")],
]
COVERED = [
    alert("ModelShifted", "swap", target="a"),
    alert("LesserSignal", "swap", target="a", kind="input_tokens"),
    alert("LesserSignal", "twin", target="a", kind="reported_model"),
    alert("ProbesFailing", "outage", target="a", upstream="main"),
    alert("NoRecentRound", "database", target="a", upstream="main"),
    alert("BankMissing", "crash"),
]


def canonical(label_sets):
    return sorted(sorted(labels.items()) for labels in label_sets)


async def test_each_cause_is_one_notification_and_mutes_only_its_own_symptoms(tmp_path):
    async with Webhook() as webhook, Alertmanager(tmp_path, webhook) as alertmanager:
        await alertmanager.fire(*(labels for incident in INCIDENTS for labels in incident), *COVERED)
        await eventually(lambda: len(webhook.notices) >= len(INCIDENTS))
        muted = [each["labels"] for each in await alertmanager.alerts() if each["status"]["inhibitedBy"]]

    told = [canonical(each["labels"] for each in notice["alerts"]) for notice in webhook.notices]
    assert sorted(told) == sorted(map(canonical, INCIDENTS))
    assert canonical(muted) == canonical(COVERED)
    for notice in webhook.notices:
        assert notice["receiver"] == notice["commonLabels"]["severity"] + "s"
