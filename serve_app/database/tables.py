"""The tables as the newest migration leaves them.

Users' text is stored as JSON in binary columns, since PostgreSQL's text can't hold every character.
"""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Date,
    Double,
    ForeignKey,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
)

REVISION = "1"
VERSION_TABLE = "drover_version"
METADATA = MetaData()


def _required(name: str, kind: Any, **options: Any) -> Column[Any]:
    return Column(name, kind, nullable=False, **options)


def _owned() -> list[Column[Any]]:
    return [Column("id", Text, primary_key=True), _required("owner", Text, index=True)]


def _leased() -> list[Column[Any]]:
    return [
        _required("finished", Boolean, index=True),
        Column("lease", Text),
        _required("lease_until", Double),
    ]


def _part_of(name: str, table: str, **options: Any) -> Column[Any]:
    return Column(name, Text, ForeignKey(f"{table}.id", ondelete="CASCADE"), **options)


usage = Table(
    "drover_usage",
    METADATA,
    Column("day", Date, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("model", Text, primary_key=True),
    Column("writer", Text, primary_key=True),
    _required("requests", BigInteger),
    _required("prompt_tokens", BigInteger),
    _required("cached_tokens", BigInteger),
    _required("generated_tokens", BigInteger),
)
responses = Table(
    "drover_responses",
    METADATA,
    *_owned(),
    *_leased(),
    _required("expires_at", Double, index=True),
    Column("previous_id", Text, index=True),
    _required("streamed", Boolean),
    _required("input", LargeBinary),
    _required("response", LargeBinary),
    Column("request", LargeBinary),
)
response_items = Table(
    "drover_response_items",
    METADATA,
    Column("id", Text, primary_key=True),
    _part_of("response_id", "drover_responses", nullable=False, index=True),
)
response_events = Table(
    "drover_response_events",
    METADATA,
    _part_of("response_id", "drover_responses", primary_key=True),
    Column("number", Integer, primary_key=True),
    _required("event", LargeBinary),
)
files = Table(
    "drover_files",
    METADATA,
    *_owned(),
    _required("expires_at", Double, index=True),
    _required("purpose", Text),
    Column("document", LargeBinary),
)
batches = Table(
    "drover_batches",
    METADATA,
    *_owned(),
    *_leased(),
    _required("input_file_id", Text),
    Column("cancelling_at", BigInteger),
    _required("document", LargeBinary),
)
batch_results = Table(
    "drover_batch_results",
    METADATA,
    _part_of("batch_id", "drover_batches", primary_key=True),
    Column("line", BigInteger, primary_key=True),
    Column("key", LargeBinary, primary_key=True),
    _required("failed", Boolean),
    _required("text", LargeBinary),
)
