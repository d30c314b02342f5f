"""Usage, responses, files and batches."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def _required(name: str, *more: Any, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, *more, nullable=False, **options)


def _owned() -> list[sa.Column[Any]]:
    return [_required("id", sa.Text, primary_key=True), _required("owner", sa.Text, index=True)]


def _leased() -> list[sa.Column[Any]]:
    return [
        _required("finished", sa.Boolean, index=True),
        sa.Column("lease", sa.Text),
        _required("lease_until", sa.Double),
    ]


def _parent(table: str) -> sa.ForeignKey:
    return sa.ForeignKey(f"{table}.id", ondelete="CASCADE")


def upgrade() -> None:
    counts = ("requests", "prompt_tokens", "cached_tokens", "generated_tokens")
    op.create_table(
        "drover_usage",
        _required("day", sa.Date, primary_key=True),
        *(_required(name, sa.Text, primary_key=True) for name in ("key", "model", "writer")),
        *(_required(name, sa.BigInteger) for name in counts),
    )
    op.create_table(
        "drover_responses",
        *_owned(),
        *_leased(),
        _required("expires_at", sa.Double, index=True),
        sa.Column("previous_id", sa.Text, index=True),
        _required("streamed", sa.Boolean),
        _required("input", sa.LargeBinary),
        _required("response", sa.LargeBinary),
        sa.Column("request", sa.LargeBinary),
    )
    op.create_table(
        "drover_response_items",
        _required("id", sa.Text, primary_key=True),
        _required("response_id", sa.Text, _parent("drover_responses"), index=True),
    )
    op.create_table(
        "drover_response_events",
        _required("response_id", sa.Text, _parent("drover_responses"), primary_key=True),
        _required("number", sa.Integer, primary_key=True),
        _required("event", sa.LargeBinary),
    )
    op.create_table(
        "drover_files",
        *_owned(),
        _required("expires_at", sa.Double, index=True),
        _required("purpose", sa.Text),
        sa.Column("document", sa.LargeBinary),
    )
    op.create_table(
        "drover_batches",
        *_owned(),
        *_leased(),
        _required("input_file_id", sa.Text),
        sa.Column("cancelling_at", sa.BigInteger),
        _required("document", sa.LargeBinary),
    )
    op.create_table(
        "drover_batch_results",
        _required("batch_id", sa.Text, _parent("drover_batches"), primary_key=True),
        _required("line", sa.BigInteger, primary_key=True),
        _required("key", sa.LargeBinary, primary_key=True),
        _required("failed", sa.Boolean),
        _required("text", sa.LargeBinary),
    )
