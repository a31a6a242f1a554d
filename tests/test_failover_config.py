import pytest
import yaml

from servedby.config.failover import failover_warnings
from servedby.config.loading import load_config
from servedby.errors import UserError

TO_B = {"on_mismatch": "failover", "failover": "b"}


@pytest.fixture
def load(tmp_path):
    def load(a, b=None, **top):
        targets = [{"name": "a", "model": "one", **a}, {"name": "b", "model": "two", **(b or {})}]
        file = tmp_path / "servedby.yaml"
        file.write_text(
            yaml.safe_dump({"upstreams": {"u": {"url": "http://u.test"}}, "targets": targets} | top)
        )
        return load_config(file)

    return load


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ({"on_mismatch": "failover"}, {}, r"targets\[0\].failover: required"),
        ({"failover": "b"}, {}, "no effect without `on_mismatch: failover`"),
        (TO_B | {"failover": "bb"}, {}, "no target 'bb'"),
        (TO_B | {"failover": "a"}, {}, r"a loop \(a -> a\)"),
        (TO_B, TO_B | {"failover": "a"}, r"a loop \(a -> b -> a\)"),
        (TO_B, {"model": "one"}, "same model at the same upstream"),
        (TO_B, {"api_key_env": "KEY"}, "failover_keys: required"),
        (TO_B | {"failover_keys": [{}]}, {}, r"failover_keys\[0\]: give api_key_env"),
    ],
)
def test_a_failover_that_could_never_work_is_refused(load, a, b, message):
    with pytest.raises(UserError, match=message):
        load(a, b)


def test_a_spare_may_opt_out_of_a_default_failover(load):
    config = load({}, {"on_mismatch": "observe"}, defaults=TO_B)
    assert [config.spare_of(target) for target in config.targets] == [config.target("b"), None]


def test_a_spare_of_another_dialect_is_a_warning(load):
    assert failover_warnings(load(TO_B)) == []
    assert "only messages requests" in failover_warnings(load(TO_B, {"api": "messages"}))[0]


def test_a_failover_that_names_no_key_of_an_app_is_a_warning(load):
    keyed = {"api_key_env": "KEY"}
    assert "`failover_keys`" in failover_warnings(load(TO_B | keyed, keyed))[0]
    assert failover_warnings(load(TO_B | {"failover_keys": [keyed]}, keyed)) == []


def test_with_no_traffic_port_upstreams_need_no_prefix_and_blind_tests_are_refused(load):
    upstreams = {name: {"url": f"http://{name}.test"} for name in "uv"}
    assert load({"upstream": "u"}, {"upstream": "v"}, listen=None, upstreams=upstreams).listen is None

    with pytest.raises(UserError, match="`listen: null`"):
        load({}, listen=None, blind={"token_env": "TOKEN"})
