"""`drover keys`, and the files that it shares with people's editors."""

import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from serve_app.api.access import keys
from serve_app.api.access.keyfile import read_keys
from serve_app.api.access.keyfile_edits import create_key
from tests.support.api_clients import CHAT, error_of, user
from tests.support.cluster_states import showing, varied
from tests.support.commands import drover
from tests.support.local_api import FakeBackend

TYPED = """\
# The team's keys.
keys:
  - name: ann  # Until June.
    key: "0123"

  # For the nightly job.
  - {name: ci, key: sk-ci, models: [m]}
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "RELOAD_S", 0)
    monkeypatch.setattr(keys, "PATIENCE_S", 10)
    return tmp_path / "new" / "keys.yaml"


def create(file, name, *options):
    return drover("keys", "create", name, "--file", file, *options).out.split()[-1]


def ask(api, key):
    return api.as_key(key).post(CHAT, model="m", messages=user("go"))


def served(file):
    return showing(FakeBackend(), varied(), api_keys_file=str(file))


def test_a_key_works_from_its_creation_to_its_revocation_and_is_never_stored(file):
    first = create(file, "ann", "--tokens-per-day", "1000", "--admin", "--expires", "30d")
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    with served(file) as api:
        second = create(file, "bob: #1", "--model", "m", "--weight", "2.5")
        assert [api.record(ask(api, key)).key for key in (first, second)] == ["ann", "bob: #1"]
        assert [call.weight for call in api.backend.calls] == [1, 2.5]
        listed = drover("keys", "list", "--file", file).out
        assert "1,000" in listed and "bob: #1" in listed
        assert not any(key[3:] in listed + file.read_text() for key in (first, second))
        assert error_of(ask(api, read_keys(file).entries[0].hash), 401)
        drover("keys", "revoke", "ann", "--file", file)
        assert [ask(api, key).status_code for key in (first, second)] == [401, 200]
        drover("keys", "revoke", "bob: #1", "--file", file)
        assert [ask(api, key).status_code for key in (None, second)] == [401, 401]
    assert drover("keys", "list", "--file", file).out == "No keys.\n"


def test_edits_keep_comments_plain_keys_and_their_caches(file):
    file.parent.mkdir()
    file.write_text(TYPED)
    with served(file) as api:
        ask(api, "0123")
        create(file, "new")
        drover("keys", "revoke", "ci", "--file", file)
        assert ask(api, "0123").status_code == 200
    assert api.backend.calls[0].tenant == api.backend.calls[1].tenant
    assert all(f"# {text}" in file.read_text() for text in ("The team's keys.", "Until June."))
    assert [entry.name for entry in read_keys(file).entries] == ["ann", "new"]


@pytest.mark.parametrize(
    "saved",
    [
        TYPED.replace("\n", "\r\n").encode("utf-8-sig"),
        TYPED.encode("utf-16"),
        TYPED.rstrip().encode(),
        f"---\n{TYPED}...\n".encode(),
        TYPED.replace("\n  ", "\n").encode(),
        b'{"keys": [{"name": "ann", "key": "0123"}, {"name": "ci", "key": "sk-ci"}]}',
    ],
)
def test_however_the_file_was_saved_an_edit_changes_only_its_key(file, saved):
    file.parent.mkdir()
    file.write_bytes(saved)
    ann, ci = read_keys(file).entries
    create(file, "new")
    assert read_keys(file).entries[:2] == (ann, ci)
    drover("keys", "revoke", "ann", "--file", file)
    first, new = read_keys(file).entries
    assert (first, new.name) == (ci, "new")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("create", "ann"), "has a key called 'ann'"),
        (("create", "x", "--expires", "soon"), "--expires takes"),
        (("create", "x", "--tokens-per-day", "0"), "tokens_per_day"),
        (("create", "a\nb"), "one line"),
        (("revoke", "an"), "it has 'ann', 'ci'"),
    ],
)
def test_a_wrong_edit_changes_nothing(file, words, cause):
    file.parent.mkdir()
    file.write_text(TYPED)
    assert cause in drover("keys", *words, "--file", file, status=2).err
    assert file.read_text() == TYPED


def test_keys_that_are_made_at_once_are_all_kept(file):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: create_key(file, f"k{n}", {}), range(16)))
    assert len(read_keys(file).entries) == 16


@pytest.mark.parametrize(
    "bad", ["tokens_per_day: lots", "expires: 30", "modles: [m]", "key: again", "admin: maybe"]
)
def test_a_bad_entry_disables_only_itself_and_is_reported(file, bad, caplog):
    file.parent.mkdir()
    file.write_text(f"keys:\n- {{name: ann, key: sk-ann, {bad}}}\n- {{name: bob, key: sk-bob}}\n")
    with served(file) as api:
        assert [ask(api, key).status_code for key in ("sk-ann", "sk-bob")] == [401, 200]
        (problem,) = api.service.problems()
    assert "'ann' is disabled" in problem and problem in caplog.text
    assert problem in drover("keys", "list", "--file", file).err
    assert "sk-ann" not in problem


@pytest.mark.parametrize(
    ("expires", "works"),
    [("2001-01-01", False), ("2001-01-01T09:00+09:00", False), ("2999-01-01", True)],
)
def test_a_key_expires(file, expires, works):
    key = create(file, "ann", "--expires", expires)
    with served(file) as api:
        reply = ask(api, key)
    assert works or "expired at 2001-01-01" in error_of(reply, 401)["message"]
    assert (reply.status_code == 200) == works
    assert ("(expired)" in drover("keys", "list", "--file", file).out) != works
