"""Targets in states that are written down rather than reached, as documents and as pages."""

from types import SimpleNamespace

from servedby.admin import pages, queries
from servedby.audit.status import TargetStatus, TargetView
from servedby.config.schema import Target
from servedby.detectors.verdict import Verdict
from servedby.fingerprint.drift import DriftState
from servedby.fingerprint.identity import IdentityState
from servedby.record import sentences
from servedby.store.spending import DaySpend
from servedby.web.markup import render

NOW = 1_800_000_000

WELL = Verdict(
    identity=IdentityState.MATCH, expected="a", drift=DriftState.STABLE, answered_at=NOW, judged_at=NOW
)


def view_of(verdict=WELL, *, target=None, difference=None, **status):
    settings = Target(**{"name": "t", "model": "a", "upstream": "main", **(target or {})})
    return TargetView(settings, TargetStatus(verdict=verdict, **status), DaySpend(), NOW, False, difference)


def document(view, *, bank=None, spare=None, listen="somewhere"):
    proxy = SimpleNamespace(
        config=SimpleNamespace(listen=listen),
        keeper=SimpleNamespace(bank=bank),
        board=SimpleNamespace(view=lambda name: spare),
        has_mismatch=lambda name: spare.status.verdict.identity is IdentityState.MISMATCH,
    )
    return queries.target(proxy, "http://proxy:1", view)


def page_of(target):
    status = SimpleNamespace(now=NOW, faults=[], ready=True, bank=None, version="0")
    values = {"root": "./", "path_of": pages.target_path, "say": sentences, "past": None, "failure": "unread"}
    return render("servedby.admin", "target.html", status=status, target=target, **values)
