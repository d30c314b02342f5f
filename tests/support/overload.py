"""Load that the default config must answer with a second replica."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.support.api_clients import TEXT
from tests.support.waiting import until


def replicas(clients):
    return clients.http.get(f"/v1/models/{clients.model}").json()["replicas"]


def spare_workers(launcher_pid):
    """Those that have done their imports. Ray ends any other idle worker within three seconds."""
    with contextlib.suppress(psutil.NoSuchProcess):
        family = psutil.Process(launcher_pid).children(recursive=True)
        idle = [p for p in family if p.name() == "ray::IDLE" and time.time() - p.create_time() > 5]
        return [p for p in idle if p.cpu_percent(0.3) < 10]


@contextlib.contextmanager
def overloaded(clients):
    """Twelve clients are busy during the block, and after it until two replicas have served."""
    done, served_by = threading.Event(), set()

    def load():
        while not done.is_set():
            reply = clients.post(TEXT, prompt="One day", max_tokens=24, ignore_eos=True)
            assert reply.status_code == 200, reply.text
            served_by.add(reply.headers["x-drover-replica"])

    with ThreadPoolExecutor(12) as pool:
        loads = [pool.submit(load) for _ in range(12)]
        try:
            yield
            until(lambda: len(served_by) == 2)
        finally:
            done.set()
    for finished in loads:
        finished.result()
