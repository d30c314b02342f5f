"""Transactions on SQLite or PostgreSQL, run off the event loop and with a limit on the wait."""

import asyncio
import logging
import re
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Lock
from typing import Any, Concatenate, ParamSpec, TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from serve_app.database.rows import Page
from serve_app.database.tables import REVISION, VERSION_TABLE
from serve_app.errors import ConfigError, StorageDown

logger = logging.getLogger("drover.database")
TIMEOUT_S = 10
_THREADS = 4
_MIGRATION_LOCK = 0x64726F766572
_SQLITE_SETTINGS = (
    "auto_vacuum = FULL",
    "journal_mode = WAL",
    "journal_size_limit = 16000000",
    "foreign_keys = ON",
    "secure_delete = ON",
)
# Without these, a server that vanishes would hold a thread for a quarter of an hour.
_POSTGRESQL_SETTINGS = {"connect_timeout": 5, "tcp_user_timeout": 20_000, "keepalives_idle": 20}
_ALEMBIC = Lock()
"""Alembic keeps the migration that it runs in global variables."""
P = ParamSpec("P")
T = TypeVar("T")
S = TypeVar("S", bound="Store")


class Database:
    """It connects on first use, so a server starts while its database is down."""

    def __init__(self, where: Path | str) -> None:
        self._where = where
        self._engine = _sqlite(where) if isinstance(where, Path) else _postgresql(where)
        self._threads = ThreadPoolExecutor(_THREADS, "database")
        self._migrating, self._migrated = Lock(), False
        self._troubles = {"read": "", "written": ""}

    @property
    def trouble(self) -> str:
        """Why the last reading or the last writing failed, if it did."""
        return self._troubles["read"] or self._troubles["written"]

    async def run(self, work: Callable[[sa.Connection], T], *, writes: bool) -> T:
        """One transaction. After a time-out it may still commit, so it must be safe to repeat."""
        loop, use = asyncio.get_running_loop(), "written" if writes else "read"
        try:
            async with asyncio.timeout(TIMEOUT_S):
                result = await loop.run_in_executor(self._threads, self._run, work)
        except (sa.exc.SQLAlchemyError, OSError, ConfigError) as error:
            cause = str(getattr(error, "orig", error)).strip().partition("\n")[0]
            self._note(use, cause or f"no answer in {TIMEOUT_S} s")
            raise StorageDown(
                "The database can't be used now; the server's log says why.", retry_after_s=5
            ) from None
        # A full disk can still be read, so only a write shows that it has room again.
        for each in {"read", use}:
            self._note(each, "")
        return result

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._engine.dispose()

    def _note(self, use: str, cause: str) -> None:
        trouble = cause and f"The database can't be {use}: {cause}"
        if trouble and trouble != self._troubles[use]:
            logger.error("%s. Requests that store nothing are still served", trouble)
        elif self._troubles[use] and not trouble:
            logger.info("The database can be %s again", use)
        self._troubles[use] = trouble

    def _run(self, work: Callable[[sa.Connection], T]) -> T:
        self._migrate()
        with self._engine.begin() as connection:
            return work(connection)

    def _migrate(self) -> None:
        with self._migrating:
            if self._migrated:
                return
            if isinstance(self._where, Path):
                self._where.parent.mkdir(0o700, parents=True, exist_ok=True)
                if not self._where.exists():
                    self._where.touch(0o600)  # It holds conversations.
            with self._engine.begin() as connection:
                if _revision(connection) != REVISION:
                    _upgrade(connection)
            self._migrated = True


class Store:
    """The queries on one kind of thing."""

    def __init__(self, database: Database) -> None:
        self.database = database


def reading(
    method: Callable[Concatenate[S, sa.Connection, P], T], *, writes: bool = False
) -> Callable[Concatenate[S, P], Coroutine[Any, Any, T]]:
    """Makes a store's method a coroutine that raises StorageDown, and gives it a transaction."""

    async def run(store: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await store.database.run(
            lambda db: method(store, db, *args, **kwargs), writes=writes
        )

    return run


def writing(
    method: Callable[Concatenate[S, sa.Connection, P], T],
) -> Callable[Concatenate[S, P], Coroutine[Any, Any, T]]:
    return reading(method, writes=True)


def insert(db: sa.Connection, table: sa.Table) -> postgresql.Insert | sqlite.Insert:
    """An INSERT that can have an ON CONFLICT clause."""
    return sqlite.insert(table) if db.dialect.name == "sqlite" else postgresql.insert(table)


def named(column: sa.Column[str], given: str) -> sa.ColumnElement[bool]:
    """An id comes from a client, and may hold what PostgreSQL would refuse with an error."""
    return column == given if re.fullmatch(r"[\w-]{1,200}", given, re.ASCII) else sa.false()


def paged(query: Any, ids: sa.Column[str], page: Page) -> Any:
    """It asks for one row more than the page holds, which shows whether there are more."""
    if page.after:
        query = query.where(ids < page.after if page.newest_first else ids > page.after)
    return query.order_by(ids.desc() if page.newest_first else ids).limit(page.limit + 1)


def _sqlite(path: Path) -> sa.Engine:
    url = sa.URL.create("sqlite", database=str(path))
    engine = sa.create_engine(url, hide_parameters=True, connect_args={"timeout": TIMEOUT_S / 2})

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        is_new = not connection.execute("PRAGMA page_count").fetchone()[0]
        for setting in _SQLITE_SETTINGS[0 if is_new else 1 :]:  # The first one writes.
            connection.execute(f"PRAGMA {setting}")

    return engine


def _postgresql(url: str) -> sa.Engine:
    from psycopg import ProgrammingError
    from psycopg.conninfo import conninfo_to_dict

    try:
        given = conninfo_to_dict(url)
    except ProgrammingError:
        raise ConfigError(
            "DROVER_DATABASE_URL is not a valid URL; percent-encode special characters in it"
        ) from None
    return sa.create_engine(
        "postgresql+psycopg://",
        connect_args=_POSTGRESQL_SETTINGS | given,
        hide_parameters=True,
        pool_pre_ping=True,
    )


def _revision(db: sa.Connection) -> str | None:
    if not sa.inspect(db).has_table(VERSION_TABLE):
        return None
    return db.scalar(sa.text(f"SELECT version_num FROM {VERSION_TABLE}"))  # type: ignore[no-any-return]


def _upgrade(db: sa.Connection) -> None:
    from alembic import command, config, util

    # Several ingress replicas may start at once.
    if db.dialect.name == "sqlite":
        db.exec_driver_sql("BEGIN IMMEDIATE")
    else:
        db.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
    settings = config.Config(attributes={"connection": db})
    settings.set_main_option("script_location", "serve_app.database:migrations")
    try:
        with _ALEMBIC:
            command.upgrade(settings, "head")
    except util.CommandError:
        raise ConfigError("a later release of Drover wrote it; use that") from None
