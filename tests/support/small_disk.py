"""A real small file system. A child mounts it in a namespace of its own, and /proc leads there."""

import errno
import itertools
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

_MOUNT = 'mount -t tmpfs -o size=32m,nr_inodes=200 none "$1" && cd "$1" && echo ready && read end'


class SmallDisk:
    def __init__(self, path):
        self.path = path

    def fill(self, leaving=0, *, inodes=False):
        """With `inodes` not even a folder can be made, as on a full ext4."""
        with (self.path / "filler").open("ab", buffering=0) as file:
            _until_full(lambda _: file.write(bytes(2**20)))
            file.truncate(file.tell() - leaving)
        if inodes:
            _until_full(lambda n: (self.path / f"filler-{n}").touch())

    def free(self):
        for path in self.path.glob("filler*"):
            path.unlink()

    @property
    def named(self):
        """How an error names it."""
        return f"the temporary folder {self.path} has no room"


def _until_full(step):
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        for n in itertools.count():
            step(n)


@pytest.fixture
def temp_disk(tmp_path, monkeypatch):
    """The temporary folder of this process and its children."""
    (point := tmp_path / "mount").mkdir()
    command = ["unshare", "--mount", "--map-root-user", "sh", "-c", _MOUNT, "sh", point]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"ready\n"
        path = Path(f"/proc/{holder.pid}/cwd")
        monkeypatch.setenv("TMPDIR", str(path))
        monkeypatch.setattr(tempfile, "tempdir", str(path))
        yield SmallDisk(path)
