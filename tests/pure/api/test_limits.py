import pytest

from serve_app.api.access.admission import may_queue
from serve_app.api.access.keyfile import read_keys
from serve_app.api.access.keys import Key
from serve_app.api.access.quotas import Quotas
from serve_app.errors import ConfigError, TooManyRequests

FILE = """\
keys:
  - name: zoë
    key: 0123
    models: small
    requests_per_minute: "60"
  - name: 7
    key: " 1e5 "
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_keys_are_read_as_typed(tmp_path, encoding):
    (tmp_path / "k").write_bytes(FILE.replace("\n", "\r\n").encode(encoding))
    first, second = read_keys(tmp_path / "k").entries
    assert (first.name, first.key, first.models) == ("zoë", "0123", ("small",))
    assert (first.requests_per_minute, second.name, second.key) == (60, "7", "1e5")


def test_a_secret_that_is_listed_twice_belongs_to_its_first_entry(tmp_path):
    (tmp_path / "k").write_text("keys: [{name: a, key: SECRET}, {name: b, key: SECRET}]")
    found = read_keys(tmp_path / "k")
    (fault,) = found.faults
    assert [entry.name for entry in found.entries] == ["a"]
    assert "'a' has the same key; the key 'b' is disabled" in fault and "SECRET" not in fault


@pytest.mark.parametrize(
    ("line", "models"),
    [
        ("models: null", None),
        ("models: ~", None),
        ("models: 'null'", ("null",)),
        ("requests_per_minute: null", None),
        ("max_concurrent:", None),
    ],
)
def test_a_null_limit_is_no_limit(tmp_path, line, models):
    (tmp_path / "k").write_text(f"keys:\n- name: a\n  key: pa$$word\n  {line}\n---\n")
    (entry,) = read_keys(tmp_path / "k").entries
    assert (entry.models, entry.requests_per_minute, entry.max_concurrent) == (models, None, None)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("keys:\n\t- {name: a, key: SECRET}", "k:2: .*tabs"),
        ("keys:\n- name: a\n  key: SECRET\n  key: b", "k:4: .*twice"),
        ('keys:\n- {name: a, key: "SECRET}', "not valid YAML"),
        ("SECRET: a", "holds no keys"),
        ("keys: [SECRET]", "keys.0"),
        ("keys: [{name: a, key:SECRET}]", "keys.0.key: this key is required"),
        ("keys: [{SECRET: ann}]", r"keys.0.\?: unknown key"),
        ("keys: [{name: a, key: b}]\nSECRET: c", "unknown key"),
        ("keys: [{name: a, key: SECRET, model: x}]", "did you mean 'models'"),
        ("keys: [{name: a, key: “SECRET”}]", "curly quotes"),
        ("keys: [{name: a, key: ' '}]", "keys.0.key"),
        ("keys: [{name: a, key: null}]", "keys.0.key"),
        ("keys: [{name: a, hash: SECRET}]", "keys.0.hash: .*goes under `key`"),
        ("keys: [{name: a, key: SECRET, weight: 0}]", "keys.0.weight"),
        ("keys: [{name: a, key: SECRET, expires: soon}]", "keys.0.expires"),
        ("keys:\n- name: a\n  key: ${SECRET}", "keys.0.key: .*not expanded"),
        ("keys: [{name: a, key: $SECRET}]", "keys.0.key: .*not expanded"),
        ("keys:\n- name: a\n  key: SECRET\n  models:", "keys.0.models: this names no model"),
        ("keys: [{name: a, key: SECRET, models: ['*']}]", "keys.0.models: there are no wildcards"),
        ("keys: [{name: a, key: SECRET, models: []}]", "keys.0.models: this names no model"),
        ("keys:\n- name: a\n  key: SECRET\n  models: a, b", r"keys.0.models: .*\[a, b\]"),
        ("keys: [{name: a, key: b}]\n---\nkeys: [{name: c, key: SECRET}]", "divided by `---`"),
        ("version: 3\nkeys: [{name: a, key: SECRET}]", "version"),
    ],
)
def test_a_bad_key_file_is_explained_without_its_secrets(tmp_path, text, advice):
    (tmp_path / "k").write_text(text)
    with pytest.raises(ConfigError, match=advice) as caught:
        read_keys(tmp_path / "k")
    assert "SECRET" not in caught.value.message


@pytest.mark.parametrize("peers", [1, 3, 100])
def test_the_sustained_rate_holds_over_all_ingresses(peers):
    key, ingresses, admitted = Key("a", requests_per_minute=30), [Quotas() for _ in range(peers)], 0
    for tick in range(6000):
        try:
            ingresses[tick % peers].take(key, peers, tick / 10)
            admitted += 1
        except TooManyRequests:
            pass
    assert 300 <= admitted <= 300 + max(30, peers)


@pytest.mark.parametrize("room", [2, 3, 4, 10, 256])
def test_one_key_leaves_room_for_another(room):
    own = 0
    while may_queue(own, room - own):
        own += 1
    assert room // 2 <= own < room
    assert may_queue(0, room - own)
