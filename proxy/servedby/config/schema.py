"""The typed configuration. ``loading`` reads it from YAML and checks how its parts fit together."""

import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import platformdirs
from msgspec import Meta

from servedby.config.values import Address, Duration, HttpUrl
from servedby.dialects.base import Api
from servedby.secret import Secret, SecretSource

PUBLISHED_SITE = "https://lm.ikale.io/data/"
MOST_PARALLEL = 3  # This equals the scorer's POOL_SIZE, which the forwarding code may not import.
HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)

Name = Annotated[str, Meta(min_length=1, max_length=200)]
ScorerName = Literal["discriminant", "modeltrace"]
Count = Annotated[int, Meta(gt=0)]
Positive = Annotated[float, Meta(gt=0, le=1e12)]
NotNegative = Annotated[float, Meta(ge=0, le=1e12)]


def default_data_dir() -> Path:
    return platformdirs.user_data_path("servedby")


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    def _refuse_both(self, *keys: str) -> None:
        given = [key for key in keys if getattr(self, key) is not None]
        if len(given) > 1:
            raise ValueError(f"give only one of {' and '.join(given)}")


class Protected(Section, frozen=True, kw_only=True):
    """A section whose routes can ask for a bearer token."""

    token_env: Name | None = None
    token_file: Path | None = None

    def __post_init__(self) -> None:
        self._refuse_both("token_env", "token_file")

    @property
    def token(self) -> SecretSource:
        return SecretSource(self.token_env, self.token_file)


class Admin(Protected, frozen=True, kw_only=True):
    listen: Address = Address("127.0.0.1", 9780)
    public_url: HttpUrl | None = None

    @property
    def url(self) -> str:
        """Where people reach the status page, for the links in alerts."""
        return self.public_url or f"http://{self.listen}"


class BlindBudget(Section, frozen=True, kw_only=True):
    """Caps on any 24 hours of blind tests. None is no cap."""

    requests_per_day: Count | None = 1000
    tokens_per_day: Count | None = 1_000_000


class Blind(Protected, frozen=True, kw_only=True):
    pool: tuple[Name, ...] = ()  # Names of targets. Empty means all of them.
    budget: BlindBudget = BlindBudget()


class BankSettings(Section, frozen=True, kw_only=True):
    source: str = PUBLISHED_SITE
    sha256: str | None = None
    refresh: Duration = Duration.parse("1d")
    scorer: ScorerName | None = None  # None: the best that the bank allows.

    def __post_init__(self) -> None:
        if self.sha256 is not None and not re.fullmatch(r"[0-9a-fA-F]{16,64}", self.sha256):
            raise ValueError("sha256 must be 16 to 64 hexadecimal digits, as `servedby bank info` prints it")


class Keyed(Section, frozen=True, kw_only=True):
    """A section that can name the key for probes. Apps send their own."""

    api_key_env: Name | None = None
    api_key_file: Path | None = None

    def __post_init__(self) -> None:
        self._refuse_both("api_key_env", "api_key_file")

    @property
    def has_key(self) -> bool:
        return bool(self.api_key_env or self.api_key_file)

    @property
    def key(self) -> SecretSource:
        return SecretSource(self.api_key_env, self.api_key_file)


class Upstream(Keyed, frozen=True, kw_only=True):
    url: HttpUrl
    prefix: str = ""
    api_key_header: Name | None = None  # None: the dialect's own, or `api-key` for Azure's URLs.
    ca_file: Path | None = None
    proxy: Secret | None = None  # The URL may hold a password.
    connect_timeout: Duration = Duration.parse("10s")
    read_timeout: Duration = Duration.parse("30m")  # Silence, not total time: a live stream has no limit.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prefix and not re.fullmatch(r"(/[\w~-][\w.~-]*)+", self.prefix, re.ASCII):
            raise ValueError("prefix must be a plain path, such as /anthropic")
        if self.api_key_header is not None and not HEADER_NAME.fullmatch(self.api_key_header):
            raise ValueError("api_key_header must be a header's name alone, such as x-api-key")


class Budget(Section, frozen=True, kw_only=True):
    """Caps on any 24 hours. None is no cap."""

    probes_per_day: Count | None = None
    tokens_per_day: Count | None = None
    cost_per_day: Positive | None = None

    @property
    def is_set(self) -> bool:
        return any(msgspec.structs.astuple(self))


class TargetBudget(Budget, frozen=True, kw_only=True):
    probes_per_day: Count | None = 120
    tokens_per_day: Count | None = 1_000_000


class Price(Section, frozen=True, kw_only=True):
    """Money for a million tokens, in the configuration's ``currency``."""

    input: NotNegative
    output: NotNegative
    cached_input: NotNegative | None = None  # None: as other input.
    cache_write: NotNegative | None = None  # None: as other input.

    def of(
        self, input_tokens: float, output_tokens: float, cached_tokens: float = 0, written_tokens: float = 0
    ) -> float:
        """Tokens that were read from a cache, or written to one, are parts of the input."""
        cost, rest = output_tokens * self.output, input_tokens
        for tokens, price in ((cached_tokens, self.cached_input), (written_tokens, self.cache_write)):
            if price is not None:
                cost += min(tokens, rest) * price
                rest -= min(tokens, rest)
        return (cost + rest * self.input) / 1e6


class OnMismatch(StrEnum):
    OBSERVE = "observe"
    HEADER = "header"
    BLOCK = "block"
    FAILOVER = "failover"


class FollowUpSettings(Section, frozen=True, kw_only=True):
    key: Literal["app", "probe"]  # Whose key pays: the request's own, or the probes'.
    interval: Duration = Duration.parse("6h")
    max_input_tokens: Count | None = None  # None: only the budget limits the size.


class ContextCheckSettings(Section, frozen=True, kw_only=True):
    tokens: Annotated[int, Meta(ge=1000, le=2_000_000)] = 100_000
    interval: Duration = Duration.parse("1d")


class Target(Keyed, frozen=True, kw_only=True):
    """One model name at one upstream. In a loaded configuration, ``name`` and ``upstream`` are filled in."""

    model: Name
    name: str = ""
    upstream: str = ""
    expect: Name | None = None
    reference: Name | None = None
    aliases: tuple[Name, ...] = ()  # Other names that replies may report for this model.
    on_mismatch: OnMismatch = OnMismatch.OBSERVE
    failover: Name | None = None  # The spare target.
    failover_keys: tuple[Keyed, ...] = ()  # Apps' keys that may borrow the spare's. Default: the probes'.

    interval: Duration = Duration.parse("1h")
    budget: TargetBudget = TargetBudget()
    price: Price | None = None
    tokenizer: Path | None = None  # A Hugging Face file. None: chosen by the model's name.

    api: Api = Api.CHAT
    stream: bool = True
    reasoning_effort: Name | None = None
    service_tier: Name | None = None
    headers: dict[str, Secret] = {}  # Gateways take keys in headers.
    body: dict[str, Any] = {}
    challenges: Path | None = None
    parallel: Annotated[int, Meta(ge=1, le=MOST_PARALLEL)] = MOST_PARALLEL
    timeout: Duration = Duration.parse("5m")
    early_stop: bool = True
    system_prompt_file: Path | None = None

    follow_up: FollowUpSettings | None = None
    context_check: ContextCheckSettings | None = None


class Notifier(Section, frozen=True, kw_only=True):
    url: Secret | None = None
    url_env: Name | None = None
    url_file: Path | None = None
    min_severity: Literal["ticket", "page"] = "ticket"

    def __post_init__(self) -> None:
        self._refuse_both("url", "url_env", "url_file")

    def read_url(self) -> Secret | None:
        return self.url or SecretSource(self.url_env, self.url_file).read()


class Config(Section, frozen=True, kw_only=True):
    upstreams: Annotated[dict[Name, Upstream], Meta(min_length=1)]
    targets: tuple[Target, ...] = ()
    # Loading merges the file's defaults into the targets. What stays is where each came from, for messages:
    # {"targets[0].interval": "defaults.interval"}.
    defaults: dict[str, str] = {}

    listen: Address | None = Address("127.0.0.1", 8080)  # None: audit, and carry no traffic.
    drain_timeout: Duration = Duration.parse("30s")
    admin: Admin = Admin()

    data_dir: Path = msgspec.field(default_factory=default_data_dir)
    database: Secret | None = None  # None: SQLite in data_dir.
    retention: Duration = Duration.parse("90d")

    bank: BankSettings = BankSettings()
    budget: Budget = Budget()
    currency: Annotated[str, Meta(min_length=1, max_length=20)] | None = None  # Only a label for prices.
    false_alarms_per_year: Positive = 1.0

    notify: tuple[Notifier, ...] = ()
    heartbeat_url: Secret | None = None
    blind: Blind | None = None

    def probe_key(self, target: Target) -> SecretSource:
        return target.key if target.has_key else self.upstreams[target.upstream].key

    def spare_of(self, target: Target) -> Target | None:
        return self.target(target.failover or "") if target.on_mismatch is OnMismatch.FAILOVER else None

    def failover_keys(self, target: Target) -> list[SecretSource]:
        return [each.key for each in target.failover_keys] or [self.probe_key(target)]

    def target(self, name: str) -> Target | None:
        return next((target for target in self.targets if target.name == name), None)
