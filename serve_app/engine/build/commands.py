"""Run a short-lived program, and explain its failure."""

import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from serve_app.errors import EngineError


def run(
    argv: Sequence[str | Path],
    what: str,
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path = Path("/"),
    timeout_s: float | None = 120,
) -> str:
    """The program's output, both streams together. `what` names it in errors.

    It runs outside the caller's folder, since ggml loads any back end that it finds there.
    """
    try:
        done = subprocess.run(
            argv,
            env=env,
            cwd=cwd,
            timeout=timeout_s,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    except subprocess.TimeoutExpired:
        raise EngineError(f"{what} did not finish in {timeout_s:g} s") from None
    except OSError as error:
        raise EngineError(f"{what} could not run: {error.strerror}") from None
    output = done.stdout.decode(errors="replace")
    if done.returncode:
        tail = "".join(f"\n  {line[:300]}" for line in output.strip().splitlines()[-20:])
        raise EngineError(f"{what} {describe_exit(done.returncode)}{tail}")
    return output


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    return f"was ended by signal {-code} ({signal.strsignal(-code)})"
