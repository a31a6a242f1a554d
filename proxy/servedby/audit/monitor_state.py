"""Everything that the monitor remembers about one target. Its size does not grow with the target's age."""

from msgspec import Struct, field

from servedby.audit.claim import Claim
from servedby.audit.signals import Signals
from servedby.audit.tracking import Track
from servedby.audit.verdicts import Alarm, AlarmKind
from servedby.audit.yardstick import Yardstick

# Extra rounds are drawn from a credit that each round tops up a little. A full one confirms three swaps
# in a row, while an endpoint that never makes up its mind gets one extra round in eight.
ROUND_COST = 8
FULL_CREDIT = 6 * ROUND_COST


class MonitorState(Struct, frozen=True, omit_defaults=True):
    """`MonitorState()` is a target that has never been probed."""

    setup: str | None = None
    has_had_bank: bool = False
    seen: bytes = b""
    credit: int = FULL_CREDIT

    track: Track = field(default_factory=Track)
    claim: Claim = field(default_factory=Claim)
    yardstick: Yardstick = field(default_factory=Yardstick)
    signals: Signals = field(default_factory=Signals)

    # The baseline was begun on a model that has since been reported as a stranger, and must leave with it.
    baseline_is_strangers: bool = False
    # The reference has left the expected model too, so the mismatch is the vendor's doing.
    vouched_for: bool = False

    alarms: tuple[Alarm, ...] = ()

    def alarm(self, kind: AlarmKind) -> Alarm | None:
        return next((alarm for alarm in self.alarms if alarm.kind is kind), None)
