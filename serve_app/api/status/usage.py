"""The usage document."""

from collections.abc import Mapping
from datetime import date, timedelta

from serve_app.api.access.usage import today
from serve_app.api.body import Json
from serve_app.database.rows import Usage, UsageGroup

USUAL_DAYS, MOST_DAYS = 30, 3660


def first_day(days: int) -> date:
    """Of a span that ends with today."""
    return today() - timedelta(days - 1)


def usage_document(found: Mapping[UsageGroup, Usage], *, stored: bool) -> Json:
    rows = [
        group._asdict() | {"day": group.day.isoformat()} | used._asdict()
        for group, used in sorted(found.items())
    ]
    return {"version": 1, "stored": stored, "usage": rows}
