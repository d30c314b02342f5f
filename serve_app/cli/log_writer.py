"""A process that writes the background server's output to a `LogFile`, and ends when that does."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from serve_app.config.log_file import LogFile


def start_logged(
    log: Path, module: str, *arguments: str
) -> tuple[subprocess.Popen[bytes], subprocess.Popen[bytes]]:
    """Starts a writer, and then the module. Both outlive this process and its terminal."""
    log.write_bytes(b"")  # If it can't be written, this is the process that can say so.
    python = [sys.executable, "-P", "-m"]
    writer = subprocess.Popen(
        [*python, __name__, str(log)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd=log.parent,
        start_new_session=True,
    )
    assert writer.stdin
    with writer.stdin as output:
        return writer, subprocess.Popen(
            [*python, module, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=log.parent,
            start_new_session=True,
        )


def main() -> None:
    # The server still prints while it stops, and a closed pipe would cut that short.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    file = LogFile(Path(sys.argv[1]))
    while data := os.read(0, 2**16):
        file.write(data)


if __name__ == "__main__":
    main()
