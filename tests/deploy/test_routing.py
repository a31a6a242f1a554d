"""The shipped grouping and inhibition, in a real Alertmanager."""

from tests.support.prometheus import Alertmanager
from tests.support.waiting import eventually
from tests.support.webhook import Webhook


def alert(name, job, severity="ticket", **labels):
    return {"alertname": f"Servedby{name}", "job": job, "severity": severity, **labels}


# Each job is one event: the notifications that people should hear of, then the alerts that those cover.
NOTIFIED = [
    [alert("ModelChanged", "swap", "page", target="a")],
    [alert("ProbesFailing", "bad key", target=target, upstream="main") for target in "abc"],
    [alert("LesserSignal", "new bank", target=target, kind="bank_changed_verdict") for target in "abc"],
    [alert("ForwardingErrors", "outage", upstream="main")],
    [alert("ProbesFailing", "outage", target="b", upstream="other")],
    [alert("DatabaseDown", "database")],
    [alert("DatabaseCorrupt", "corrupt")],
    [alert("Down", "crash", "page")],
    [alert("ModelChanged", "crash", "page", target="a")],
]
COVERED = [
    alert("ProbesFailing", "outage", target="a", upstream="main"),
    alert("NoRecentRound", "database", target="a", upstream="main"),
    alert("NoRecentRound", "corrupt", target="a", upstream="main"),
    alert("BankMissing", "crash"),
]


def canonical(label_sets):
    return sorted(sorted(labels.items()) for labels in label_sets)


async def test_each_cause_is_one_notification_and_mutes_only_its_own_symptoms(tmp_path):
    async with Webhook() as webhook, Alertmanager(tmp_path, webhook) as alertmanager:
        await alertmanager.fire(*(labels for group in NOTIFIED for labels in group), *COVERED)
        await eventually(lambda: len(webhook.notices) >= len(NOTIFIED))
        muted = [each["labels"] for each in await alertmanager.alerts() if each["status"]["inhibitedBy"]]

    told = [canonical(each["labels"] for each in notice["alerts"]) for notice in webhook.notices]
    assert sorted(told) == sorted(map(canonical, NOTIFIED))
    assert canonical(muted) == canonical(COVERED)
    for notice in webhook.notices:
        assert notice["receiver"] == notice["commonLabels"]["severity"] + "s"
