"""Where an ingress's state is kept, if anywhere."""

from dataclasses import dataclass, field
from pathlib import Path

from serve_app.config.paths import absolute
from serve_app.config.variables import variable
from serve_app.errors import ConfigError

_POSTGRESQL = ("postgresql", "postgres", "postgresql+psycopg", "postgresql+psycopg2")


@dataclass(frozen=True)
class Location:
    database: Path | str = field(repr=False)
    """SQLite's file, or PostgreSQL's URL."""
    files: str | None
    """A path or an fsspec URL. None where only a database is given."""


def locate_state(state_dir: str | None) -> Location | None:
    remote = state_dir is not None and "://" in state_dir
    folder = state_dir and (state_dir.rstrip("/") if remote else str(absolute(state_dir)))
    if url := variable("DROVER_DATABASE_URL"):
        scheme, _, rest = url.partition("://")
        # The URL is never quoted, since it holds a password.
        if scheme.lower() not in _POSTGRESQL:
            raise ConfigError(
                "DROVER_DATABASE_URL must look like postgresql://USER:PASSWORD@HOST/DATABASE; "
                "for SQLite, unset it and set the ingress's `state_dir`"
            )
        return Location(f"postgresql://{rest}", folder and f"{folder}/files")
    if remote:
        raise ConfigError(
            "state_dir: SQLite needs a local folder; a URL goes with DROVER_DATABASE_URL"
        )
    return Location(Path(folder, "drover.db"), f"{folder}/files") if folder else None
