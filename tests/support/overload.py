"""Load that the default config must answer with a second replica."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.api_clients import TEXT
from tests.support.waiting import until


def replicas(clients):
    return clients.http.get(f"/v1/models/{clients.model}").json()["replicas"]


def overload(clients):
    """Returns once both replicas have served. The second must be there within 15 s."""
    done, served_by = threading.Event(), set()

    def load():
        while not done.is_set():
            reply = clients.post(TEXT, prompt="One day", max_tokens=24, ignore_eos=True)
            assert reply.status_code == 200, reply.text
            served_by.add(reply.headers["x-drover-replica"])

    began = time.monotonic()
    with ThreadPoolExecutor(12) as pool:
        loads = [pool.submit(load) for _ in range(12)]
        try:
            until(lambda: replicas(clients) == 2, 15)
            print(f"two replicas after {time.monotonic() - began:.1f} s")
            until(lambda: len(served_by) == 2, 15)
        finally:
            done.set()
    for finished in loads:
        finished.result()
