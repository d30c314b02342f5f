"""The API over the fake engine, as a process that a test can kill. It prints its URL.

Usage: python -m tests.support.api_process SETTINGS_AS_JSON CALLS

The engine answers that many calls, and holds the rest.
"""

import json
import sys

from serve_app.database import leases
from tests.support.local_api import FakeBackend, serving

if __name__ == "__main__":
    leases.LEASE_S = 1.5
    with serving(FakeBackend(), **json.loads(sys.argv[1])) as api:
        api.backend.script.hold, api.backend.script.released = True, range(int(sys.argv[2]))
        print(api.url, flush=True)
        sys.stdin.read()
