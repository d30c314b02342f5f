"""What a request's headers say, and the reply header that names what was left out."""

import heapq
import re
import secrets
from collections.abc import Collection
from urllib.parse import quote

from serve_app.api.request.record import RequestRecord

Headers = dict[bytes, bytes]
_SANE_ID = re.compile(rb"[A-Za-z0-9_.:/+=@-]{1,128}")
_SESSIONS = (
    b"x-claude-code-session-id",
    b"session-id",  # Codex, which has used both spellings.
    b"session_id",
    b"x-session-affinity",  # opencode
    b"x-session-id",
    b"x-openwebui-chat-id",
)
# Proxies refuse a reply whose headers pass a few kilobytes.
_MOST_NAMES, _LONGEST_NAME = 20, 100


def secrets_in(headers: Headers) -> list[bytes]:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    found = (token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
    return [secret.strip() for secret in found if secret.strip()]


def session_in(headers: Headers) -> str:
    return next((headers[name].decode("latin-1") for name in _SESSIONS if headers.get(name)), "")


def new_record(headers: Headers, route: str) -> RequestRecord:
    own_id = headers.get(b"x-request-id", b"")
    return RequestRecord(
        own_id.decode() if _SANE_ID.fullmatch(own_id) else f"req_{secrets.token_hex(12)}",
        route,
        background=headers.get(b"x-drover-priority", b"").strip().lower() == b"batch",
    )


def ignored_header(names: Collection[str]) -> str:
    """The names come from the client, so they are percent-encoded."""
    shortest = heapq.nsmallest(_MOST_NAMES, names, lambda name: (len(name), name))
    shown = sorted(quote(name[:_LONGEST_NAME], safe="[]")[:_LONGEST_NAME] for name in shortest)
    return ", ".join(shown + ["..."] * (len(names) > _MOST_NAMES))
