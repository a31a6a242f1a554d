"""Targets in states that are written down rather than reached, as documents and as pages."""

from types import SimpleNamespace

from servedby.admin import pages, queries
from servedby.audit.status import StoredStatus, TargetView
from servedby.config.schema import Target
from servedby.detectors.verdict import Verdict
from servedby.fingerprint.drift import DriftState
from servedby.fingerprint.identity import IdentityState
from servedby.store.spending import DaySpend
from servedby.traffic.results import Results
from servedby.web.markup import render

NOW = 1_800_000_000

WELL = Verdict(
    identity=IdentityState.MATCH, expected="a", drift=DriftState.STABLE, answered_at=NOW, judged_at=NOW
)


def view_of(verdict=WELL, *, target=None, difference=None, **status):
    settings = Target(**{"name": "t", "model": "a", "upstream": "main", **(target or {})})
    return TargetView(settings, StoredStatus(verdict=verdict, **status), DaySpend(), NOW, False, difference)


def document(view, *, bank=None, spare=None, listen="somewhere"):
    proxy = SimpleNamespace(
        config=SimpleNamespace(listen=listen, currency=None),
        plane=SimpleNamespace(results=Results([view.target])),
        keeper=SimpleNamespace(bank=bank),
        statuses=SimpleNamespace(view=lambda name: spare),
        has_mismatch=lambda name: spare.status.verdict.identity is IdentityState.MISMATCH,
    )
    return queries.target(proxy, "http://proxy:1", view)


def page_of(target, ranking=()):
    status = SimpleNamespace(now=NOW, faults=[], ready=True, bank=None, version="0", currency=None)
    values = {"root": "./", "path_of": pages.target_path, "past": None, "failure": "unread"}
    return render("servedby.admin", "target.html", status=status, target=target, ranking=ranking, **values)
