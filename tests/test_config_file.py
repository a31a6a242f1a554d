import re

import pytest

from servedby import preflight
from servedby.config.loading import load_config
from servedby.config.schema import MOST_PARALLEL
from servedby.config.values import Address, Duration
from servedby.errors import UserError
from servedby.fingerprint.scoring import POOL_SIZE
from servedby.probes.endpoint import Endpoint
from servedby.probes.keys import ProbeKeys
from tests.conftest import ROOT

UPSTREAM = "upstreams:\n  main:\n    url: https://api.example.com/v1\n"
TWO_UPSTREAMS = UPSTREAM + "  other: {url: 'https://other.example', prefix: /other}\n"


@pytest.fixture
def load(tmp_path):
    def load(text):
        path = tmp_path / "servedby.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        config = load_config(path)
        preflight.check(config, str(path))
        return config

    return load


def target(fields):
    return UPSTREAM + f"targets:\n  - {{model: m, {fields}}}\n"


def test_a_target_needs_only_its_model(load):
    (only,) = load(target("")).targets

    assert (only.name, only.upstream, only.interval) == ("main/m", "main", 3600)
    assert (only.budget.probes_per_day, only.budget.tokens_per_day) == (120, 1_000_000)


@pytest.mark.parametrize("name", ["minimal", "full"])
def test_the_shipped_examples_are_valid(name, monkeypatch):
    for variable in ("OPENAI_API_KEY", "RESELLER_API_KEY", "VENDOR_API_KEY", "SERVEDBY_ADMIN_TOKEN"):
        monkeypatch.setenv(variable, "key")

    config = load_config(ROOT / "config" / f"{name}.yaml")
    preflight.check(config, name)

    assert config.targets[0].model == "gpt-6-sol"


@pytest.mark.parametrize("name", ["4.10", "0123", "1e3", "no", "2026-01-01", "1_000", "0x1F", "12:30"])
def test_a_model_name_that_yaml_would_read_as_something_else_stays_as_typed(load, name):
    assert load(UPSTREAM + f"targets:\n  - model: {name}\n").targets[0].model == name


def test_a_file_saved_on_windows_reads_as_a_clean_one(load):
    text = target("interval: 90m")

    assert load(b"\xef\xbb\xbf\r\n" + text.replace("\n", "  \r\n\r\n").encode()) == load(text)


@pytest.mark.parametrize("number", ["2000000", "2_000_000", "2e6", "'2000000'", "2000000.0"])
def test_numbers_may_be_spelled_in_the_usual_ways(load, number):
    assert load(target(f"budget: {{tokens_per_day: {number}}}")).targets[0].budget.tokens_per_day == 2_000_000


def test_extra_body_fields_keep_their_json_types(load):
    body = load(target("body: {a: [0, 0.5, true, null, '03'], day: 2026-01-01}")).targets[0].body

    assert body == {"a": [0, 0.5, True, None, "03"], "day": "2026-01-01"}


def test_anchors_share_settings_between_targets(load):
    config = load(UPSTREAM + "targets:\n  - &base {model: a, interval: 2h}\n  - {<<: *base, model: b}\n")

    assert [(each.model, each.interval) for each in config.targets] == [("a", 7200), ("b", 7200)]


def test_a_trailing_slash_and_an_empty_section_change_nothing(load):
    assert load(UPSTREAM.replace("/v1", "/v1/") + "targets:\nadmin:\n") == load(UPSTREAM)


def test_paths_start_from_the_files_folder_and_a_key_file_may_end_in_a_newline(load, tmp_path):
    (tmp_path / "key").write_bytes(b"\xef\xbb\xbfsk-123\r\n")
    config = load(UPSTREAM + "    api_key_file: key\ndata_dir: data\ntargets: [{model: m}]")

    assert config.upstreams["main"].key.read().reveal() == "sk-123"
    assert config.data_dir == tmp_path / "data"


@pytest.mark.parametrize("line", ["OPENAI_API_KEY=hunter2\n", 'export KEY="hunter2"'])
def test_an_env_file_is_not_taken_for_a_key(load, tmp_path, line):
    text = UPSTREAM + "    api_key_file: key\ntargets: [{model: m}]"
    (tmp_path / "key").write_text(line)
    with pytest.raises(UserError, match=r"with no NAME= before it$"):
        load(text)

    (tmp_path / "key").write_text("QUJDRA==\n")
    assert load(text).upstreams["main"].key.read().reveal() == "QUJDRA=="


def test_defaults_reach_every_target_and_sections_merge_key_by_key(load):
    first, second = load(
        UPSTREAM + "defaults:\n  interval: 2h\n  budget: {probes_per_day: 30}\n  follow_up: {interval: 1d}\n"
        "  body: {provider: {order: [a], sort: price}}\n"
        "targets:\n  - {model: a, budget: , follow_up: {key: app}}\n"
        "  - {model: b, interval: 3h, budget: {tokens_per_day: 5}, follow_up: null,"
        " body: {provider: {order: [b]}}}"
    ).targets

    assert (first.interval, first.budget.probes_per_day, first.budget.tokens_per_day) == (7200, 30, 1_000_000)
    assert (first.follow_up.key, first.follow_up.interval) == ("app", 86_400)
    assert (second.interval, second.budget.probes_per_day, second.budget.tokens_per_day) == (10_800, 30, 5)
    assert (second.follow_up, second.body) == (None, {"provider": {"order": ["b"], "sort": "price"}})


def test_a_targets_own_key_is_the_one_that_probes_carry_and_that_apps_are_compared_with(
    load, tmp_path, monkeypatch
):
    monkeypatch.setenv("SHARED", "sk-shared")
    (tmp_path / "key").write_text("sk-own")
    config = load(
        UPSTREAM + "    api_key_env: NEVER_READ\ndefaults: {api_key_env: SHARED}\n"
        "targets: [{model: a}, {model: b, api_key_file: key}]"
    )
    keys = ProbeKeys()
    keys.read(config)

    assert [Endpoint.for_target(config, each).key.reveal() for each in config.targets] == [
        "sk-shared",
        "sk-own",
    ]
    assert [keys.matches("main", model, "sk-own") for model in ("a", "b", "other")] == [False, True, True]


ALIAS_BOMB = "a0: &a0 [x, x, x, x, x, x, x, x], " + ", ".join(
    f"a{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 8)}]" for level in range(1, 12)
)

MISTAKES = [
    ("", "the file is empty"),
    ("retention:\xa01d\n" + UPSTREAM, "line 1: not valid YAML: replace its no-break space"),
    ("upstreams: [", "line 1: not valid YAML"),
    (UPSTREAM.encode("utf-16"), "not UTF-8"),
    ("listen: 127.0.0.1:1", "upstreams: this key is required"),
    (UPSTREAM + "lisen: x", "line 4: lisen: unknown key; did you mean 'listen'?"),
    (UPSTREAM + "retention: 1d\nretention: 2d", "line 5: retention: this key is given twice"),
    (UPSTREAM + "listen: 8080", "listen: '8080' is not HOST:PORT"),
    (UPSTREAM + "listen: 127.0.0.1:9780", "admin.listen: 127.0.0.1:9780 is the traffic port too"),
    (UPSTREAM + "targets: {model: m}", "targets: expected a list"),
    (UPSTREAM + "false_alarms_per_year: 0", "false_alarms_per_year: expected a number > 0"),
    (UPSTREAM + "false_alarms_per_year: nan", "false_alarms_per_year: expected a number > 0"),
    (UPSTREAM + "database: mysql://user:hunter2@host/db", "database: not a URL such as postgresql://"),
    (UPSTREAM + "notify: [{url: 'nosuch://hunter2'}]", "notify[0]: not a URL that apprise knows"),
    (UPSTREAM + "notify: [{min_severity: page}]", "notify[0]: give one of url"),
    (UPSTREAM + "heartbeat_url: hunter2", "heartbeat_url: not an http"),
    (UPSTREAM + "heartbeat_url: 'http://[hunter2'", "heartbeat_url: not an http"),
    (UPSTREAM + "heartbeat_url: 'http://a..b/hunter2'", "heartbeat_url: not an http"),
    (UPSTREAM + "admin: {public_url: 'http://[hunter2]/'}", "admin.public_url: not a URL"),
    (UPSTREAM + "database: postgresql://user:a@hunter2@host/db", "database: write an @ in the password"),
    (UPSTREAM + "notify: [{url_env: 'slack://hunter2'}]", "notify[0]: no such environment variable"),
    (UPSTREAM + "admin: {token_env: gsk_hunter2}", "admin.token_env: no such environment variable"),
    (UPSTREAM + "    api_key_header: 'Key: hunter2'", "api_key_header must be a header's name"),
    (UPSTREAM + "listen: é..x:1", "is not HOST:PORT"),
    (UPSTREAM + "data_dir: ~no-such-user/data", "data_dir: '~no-such-user/data' starts in a home folder"),
    (UPSTREAM + "data_dir: " + "x" * 300, "File name too long"),
    (UPSTREAM + r'data_dir: "a\0b"', "data_dir: holds an escaped NUL"),
    (target(r'expect: "\ud800"'), "targets[0].expect: holds an escaped NUL or surrogate"),
    (target(r'expect: "\U99999999"'), "escape names no character"),
    (target("body: {a: !!int '{'}"), "body.a: not a value that JSON can hold"),
    (target("budget: {tokens_per_day: }"), "tokens_per_day: a value is missing; write null"),
    (target("body: {a: 010}"), "body.a: not a plain number"),
    (target("body: {a: [12:30]}"), "body.a[0]: not a plain number"),
    (UPSTREAM.replace("api.example.com", "${HOST}"), "upstreams.main.url: variables are not expanded"),
    (target("body: {a: .nan}"), "body.a: not a value that JSON can hold"),
    (UPSTREAM + "bank: {source: missing.jsonl}", "bank.source: "),
    (UPSTREAM + "bank: {sha256: abc}", "bank: sha256 must be"),
    (UPSTREAM + "    ca_file: servedby.yaml", "upstreams.main.ca_file: "),
    (UPSTREAM + "    api_key_env: A\n    api_key_file: b", "give only one of api_key_env and api_key_file"),
    (
        UPSTREAM + "    api_key_env: NO_SUCH\ntargets: [{model: m}]",
        "api_key_env: the environment variable NO_SUCH",
    ),
    (UPSTREAM + "    api_key_env: sk-hunter2\ntargets: [{model: m}]", "not the secret itself"),
    (UPSTREAM + "    api_key: hunter2", "did you mean 'api_key_env'?"),
    (UPSTREAM + "  other: {url: 'https://b.example'}", "upstreams.other.prefix: 'main' already takes"),
    (UPSTREAM.replace("https://", ""), "upstreams.main.url: not a URL"),
    (UPSTREAM.replace("https://", "https://me:hunter2@"), "must not hold a user name"),
    (UPSTREAM + "targets: [{model: m}, {model: m}]", "targets[1].name: 'main/m' is used twice"),
    (UPSTREAM + "targets: [{model: }]", "targets[0].model: a value is missing"),
    (TWO_UPSTREAMS + "targets: [{model: m}]", "targets[0].upstream: required with several upstreams"),
    (target("upstream: mian"), "no upstream 'mian'; did you mean 'main'?"),
    (target("intervall: 1h"), "line 5: targets[0].intervall: unknown key; did you mean 'interval'?"),
    (target("interval: 60"), "targets[0].interval: '60' is not a duration; give a unit"),
    (target("interval: 0.5s"), "not between 1 second"),
    (target("api: response"), "did you mean 'responses'?"),
    (target("stream: maybe"), "expected true or false"),
    (target("parallel: 4"), "targets[0].parallel: expected a whole number <= 3"),
    (target("budget: {tokens_per_day: '1,000'}"), "expected a number such as"),
    (target("budget: {tokens_per_day: 1,000}"), "budget.000: unknown key; write numbers with no comma"),
    (target("budget: {tokens_per_day: 100.000}"), "tokens_per_day: '100.000' could mean two numbers"),
    (target("headers: {X-Key: 'hunter2 ${KEY}'}"), "headers.X-Key: variables are not expanded"),
    (UPSTREAM + "data_dir: $HOME/data", "line 4: data_dir: variables are not expanded"),
    (UPSTREAM + "---\n" + UPSTREAM, "line 4: not valid YAML: expected a single document"),
    (UPSTREAM.encode("utf-16-le"), "holds NUL characters"),
    (target("budget: {cost_per_day: 1}"), "targets[0].price: required"),
    (target("reference: main/m"), "has a reference itself"),
    (target("body: {temperature: 1}"), "targets[0].body: `temperature`"),
    (target("headers: {'a b': hunter2}"), "targets[0].headers: 'a b'"),
    (target("system_prompt_file: missing.txt"), "targets[0].system_prompt_file: "),
    (target("challenges: missing.json"), "targets[0].challenges: "),
    (target("") + "blind: {pool: [main/m]}", "blind.token_env: required"),
    (target(f"body: {{{ALIAS_BOMB}}}"), "once aliases are expanded"),
    (target("body: &loop {again: *loop}"), "levels deep"),
    (target("body: " + "[" * 5000), "levels deep"),
    (UPSTREAM + "defaults: {intervall: 1h}", "line 4: defaults.intervall: unknown key; did you mean"),
    (UPSTREAM + "defaults: [1h]", "defaults: expected a mapping"),
    (UPSTREAM + "default: {}", "did you mean 'defaults'?"),
    (target("interval: 1h") + "defaults: {interval: 5}", "line 6: defaults.interval: '5' is not a duration"),
    (
        target("budget: {}") + "defaults: {budget: {tokens_per_day: 0}}",
        "defaults.budget.tokens_per_day: expected",
    ),
    (target("") + "defaults: {upstream: mian}", "defaults.upstream, for targets[0]: no upstream 'mian'"),
    (
        target("") + "defaults: {api_key_env: NO_SUCH}",
        "defaults.api_key_env, for targets[0]: the environment",
    ),
    (target("api_key_env: NO_SUCH"), "targets[0].api_key_env: the environment variable NO_SUCH"),
    (target("api_key_env: A, api_key_file: b"), "targets[0]: give only one of"),
    ("#" * 3_000_000, "larger than the limit of 2 MiB"),
]


@pytest.mark.parametrize(("text", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_a_mistake_names_the_file_the_key_and_the_cause_but_no_secret(load, text, message):
    with pytest.raises(UserError, match=re.escape(message)) as refusal:
        load(text)

    assert "servedby.yaml" in str(refusal.value)
    assert "hunter2" not in str(refusal.value)


def test_a_configuration_prints_none_of_its_secrets(load):
    config = load(target("headers: {X-Key: hunter2}") + "notify: [{url: 'json://host.example/hunter2'}]")

    assert "hunter2" not in repr(config)


@pytest.mark.parametrize(
    ("text", "seconds", "shown"),
    [("1s", 1, "1s"), ("1h 30m", 5400, "1h30m"), ("1.5d", 129_600, "1d12h"), ("2w", 1_209_600, "14d")],
)
def test_durations(text, seconds, shown):
    assert (Duration.parse(text), str(Duration.parse(text))) == (seconds, shown)


@pytest.mark.parametrize(
    ("text", "is_loopback"),
    [("127.0.0.1:1", True), ("[::1]:1", True), ("localhost:1", True), (":1", False), ("0.0.0.0:1", False)],
)
def test_only_loopback_addresses_count_as_loopback(text, is_loopback):
    assert Address.parse(text).is_loopback is is_loopback


def test_parallel_is_capped_by_the_scorers_pooling_size():
    assert MOST_PARALLEL == POOL_SIZE
