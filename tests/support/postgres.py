"""PostgreSQL for the tests. Run as a module, it installs conda-forge's under DROVER_HOME."""

import asyncio
import itertools
import os
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import psycopg
import rattler
from filelock import FileLock

from serve_app.cluster.launcher.local_node import free_port
from serve_app.config.home import drover_home
from tests.support.waiting import until

MAJOR = 17
# It refuses to run as root.
_AS_USER = ["unshare", "--user", "--map-user=1000", "--map-group=1000"] * (os.geteuid() == 0)


def programs():
    folder = drover_home() / "test-tools" / f"postgresql-{MAJOR}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as work:
                asyncio.run(_install(Path(work), folder))
                Path(work, "new").rename(folder)
    return folder / "bin"


async def _install(work, home):
    records = await rattler.solve(
        ["conda-forge"],
        [f"postgresql {MAJOR}.*"],
        gateway=rattler.Gateway(cache_dir=work / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        records,
        work / "new",
        cache_dir=work / "packages",
        alternative_target_prefix=home,
        execute_link_scripts=False,
        show_progress=False,
    )


class Postgres:
    def __init__(self, folder):
        self._folder, self._port, self._numbers = Path(folder), free_port(), itertools.count()
        self._process = None
        options = ["--auth=trust", "--username=drover", "--no-sync", "--encoding=UTF8"]
        subprocess.run(
            [*_AS_USER, programs() / "initdb", *options, "--locale=C", self._folder / "data"],
            check=True,
            capture_output=True,
        )

    def url(self, database):
        return f"postgresql://drover@127.0.0.1:{self._port}/{database}"

    def new_database(self):
        name = f"test_{next(self._numbers)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def start(self):
        settings = ["-h", "127.0.0.1", "-p", str(self._port), "-k", "", "-c", "fsync=off"]
        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen(
                [*_AS_USER, programs() / "postgres", "-D", self._folder / "data", *settings],
                stderr=log,
            )
        until(self._answers, 30, (self._folder / "log").read_text)

    def stop(self):
        self._process.send_signal(signal.SIGINT)  # This one does not wait for clients.
        self._process.wait(30)

    @contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def hung(self):
        first = psutil.Process(self._process.pid)
        first.suspend()
        family = [first, *first.children()]
        try:
            for process in family:
                _unless_gone(process.suspend)
            yield
        finally:
            for process in family:
                _unless_gone(process.resume)

    def _answers(self):
        try:
            psycopg.connect(self.url("postgres")).close()
        except psycopg.OperationalError:
            return False
        return True


def _unless_gone(action):
    with suppress(psutil.NoSuchProcess):
        action()


if __name__ == "__main__":
    print(programs())
