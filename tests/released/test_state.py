"""The first formats of the database, the remembered config and hashed keys still open."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.released import internals
from tests.support.batches import outcome
from tests.support.commands import drover

SAVED = Path(__file__).with_name("state-1")
SECRET = (SAVED / "secret").read_text().strip()


@pytest.fixture
def folder(state_home):
    shutil.copytree(SAVED, state_home)
    with closing(sqlite3.connect(state_home / "drover.db")) as database:
        database.executescript((SAVED / "drover.sql").read_text())
    return state_home


def test_the_remembered_models_are_there(folder):
    assert drover("list").out.splitlines()[1].split()[0] == "kept"


def test_a_hashed_key_finds_all_that_it_stored(fake_llama, folder):
    settings = {"state_dir": str(folder), "api_keys_file": str(folder / "keys.yaml")}
    models = {"m": {"source": "./sources/small.gguf"}}
    with internals.ingress(models, key=SECRET, **settings) as api:
        sdk = api.openai
        (row,) = api.http.get("/usage?days=3660").json()["usage"]
        assert (row["key"], row["requests"], row["generated_tokens"]) == ("ann", 4, 48)
        (batch,) = sdk.batches.list()
        assert [line["custom_id"] for line in outcome(sdk, batch)[1]] == ["c0", "c1"]
        items = sdk.responses.input_items.list(batch.metadata["response"], order="asc")
        assert [item.content[0].text for item in items][::2] == ["one", "two"]
