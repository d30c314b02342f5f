"""Migrations, and serving while the database is down, hung or full."""

import asyncio
import sqlite3
import stat
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from serve_app.database import connection, tables
from serve_app.database.connection import Database
from serve_app.database.location import locate_state
from serve_app.errors import ConfigError, StorageDown
from tests.support.api_clients import CHAT, RESPONSES, error_of, user
from tests.support.waiting import soon


def opened(stored):
    return closing(Database(locate_state(stored["state_dir"]).database))


async def test_the_migrations_make_the_tables_also_when_several_start_at_once(stored):
    def differences(db):
        context = MigrationContext.configure(db, opts={"version_table": tables.VERSION_TABLE})
        return compare_metadata(context, tables.METADATA)

    with opened(stored) as one, opened(stored) as two, opened(stored) as three:
        runs = (each.run(differences, writes=False) for each in (one, two, three))
        assert await asyncio.gather(*runs) == [[], [], []]
    config = Config()
    config.set_main_option("script_location", "serve_app.database:migrations")
    assert ScriptDirectory.from_config(config).get_current_head() == tables.REVISION


async def test_a_later_releases_database_is_left_alone(stored):
    later = sa.text(f"UPDATE {tables.VERSION_TABLE} SET version_num = '999'")
    with opened(stored) as database:
        await database.run(lambda db: db.execute(later), writes=True)
    with opened(stored) as database:
        with pytest.raises(StorageDown):
            await database.run(lambda db: None, writes=False)
        assert "a later release" in database.trouble


@pytest.mark.parametrize("url", ["mysql://u:secret@h/d", "secret", "postgresql://u:secret%zz@h/d"])
def test_a_wrong_url_is_refused_without_its_password(url, monkeypatch):
    monkeypatch.setenv("DROVER_DATABASE_URL", url)
    with pytest.raises(ConfigError, match="DROVER_DATABASE_URL") as raised:
        Database(locate_state(None).database)
    assert "secret" not in str(raised.value)


def test_only_its_user_can_read_the_state(start, tmp_path):
    api = start(state_dir=str(tmp_path / "state"))
    assert api.post(RESPONSES, input="go", store=True).status_code == 200
    for path in (tmp_path / "state", *(tmp_path / "state").iterdir()):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path


@contextmanager
def locked(path):
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        yield


@contextmanager
def full(api):
    """SQLite answers as on a full disk once it may have no more pages."""

    def limit(pages):
        def apply(link, *_):
            link.execute(f"PRAGMA max_page_count = {pages}")

        sa.event.listen(api.service.storage.database._engine, "checkout", apply)

    limit(1)
    yield
    limit(2**30)


@pytest.mark.parametrize("fault", ["stopped", "hung", "locked", "full"])
def test_generation_goes_on_and_no_usage_is_lost(start, fault, request, tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "TIMEOUT_S", 1)
    if fault in ("stopped", "hung"):
        postgres = request.getfixturevalue("postgres")
        monkeypatch.setenv("DROVER_DATABASE_URL", postgres.new_database())
    settings = {"state_dir": str(tmp_path / "state"), "store_responses": True}
    api = start(**settings)
    soon(lambda: api.post(RESPONSES, input="go").json()["store"])
    faults = {
        "locked": lambda: locked(Path(tmp_path, "state/drover.db")),
        "full": lambda: full(api),
    }
    with faults.get(fault, lambda: getattr(postgres, fault)())():
        for _ in range(3):
            assert api.post(CHAT, messages=user("go")).status_code == 200
        refused = api.post(RESPONSES, input="go" * 99_999, store=True)
        assert error_of(refused, 503)["code"] == "storage_unavailable"
        unkept = api.post(RESPONSES, input="go" * 99_999)
        assert (unkept.json()["store"], unkept.headers["x-drover-ignored"]) == (False, "store")
        assert fault == "full" or "The database can't be" in api.service.problems()[0]
    soon(lambda: api.post(RESPONSES, input="go", store=True).status_code == 200)
    soon(lambda: not api.service.problems())
    api.stop()
    (row,) = start(**settings).http.get("/usage").json()["usage"]
    assert row["requests"] == len(api.backend.calls)


def test_a_server_starts_while_its_database_is_down(start, postgres, monkeypatch):
    monkeypatch.setenv("DROVER_DATABASE_URL", postgres.new_database())
    with postgres.stopped():
        api = start()
        assert api.post(CHAT, messages=user("go")).status_code == 200
        assert error_of(api.http.get("/usage"), 503)
    other = start()
    soon(lambda: other.http.get("/usage").json()["usage"])
