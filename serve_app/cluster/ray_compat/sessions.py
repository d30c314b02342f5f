"""Bounds what private clusters leave in Ray's temporary folder, where Ray deletes nothing."""

import fcntl
import shutil
from contextlib import suppress
from pathlib import Path
from typing import IO

_MARK = "drover-private-1"
"""In the folder of a private cluster, locked while that runs. The 1 is its format version."""
_KEPT = 3


def claim(session: Path) -> IO[str]:
    """Deletes all but the last few of those that have ended. Keep the result open."""
    mark = (session / _MARK).open("w")
    fcntl.flock(mark, fcntl.LOCK_EX)
    # Their names begin with the date.
    for earlier in sorted(session.parent.glob(f"session_2*/{_MARK}"))[: -_KEPT - 1]:
        with suppress(OSError), earlier.open("r+") as other:  # It runs, or is another user's.
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(earlier.parent)
    return mark
