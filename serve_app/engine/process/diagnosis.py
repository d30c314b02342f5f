"""Why an engine exited, in words that say what to do."""

import os
import re
import signal
import sys
from pathlib import Path

from serve_app.engine.build.commands import describe_exit
from serve_app.engine.options.plan import Plan
from serve_app.errors import ConfigError, DroverError, EngineError

_SMALLER = "lower `context` or `slots`, or choose a smaller quantisation"
UNKNOWN_MODEL = (
    "this build of llama.cpp does not know the model's architecture or tokenizer; "
    "`drover engine upgrade` installs a newer one"
)
# Each is a pattern in the log, its meaning, and whether trying again is useless.
_CAUSES = (
    (r"failed to connect to \S+:\d+", "a member is out of reach; check the firewalls", False),
    (r"error while handling argument|error: invalid argument", "check `engine_args`", True),
    (r"unknown model architecture|unknown pre-tokenizer", UNKNOWN_MODEL, True),
    (r"chat template (parsing error|is not supported)", "set a valid `chat_template`", True),
    (r"failed to (load|apply) lora", "an adapter in `lora` does not fit this model", True),
    (r"failed to load multimodal", "`mmproj` does not fit this model or engine", False),
    (r"failed to load draft model", "the model in `draft` could not be loaded", False),
    (r"not within the file bounds", "the model file is cut off; fetch it again", False),
    (r"out of memory|failed to allocate|bad_alloc", f"memory ran out; {_SMALLER}", False),
    (r"error while loading shared libraries", "the engine lacks a library it needs", False),
)
_BY_CODE = {
    -signal.SIGKILL: f"it was killed, usually for lack of memory; if so, {_SMALLER}",
    -signal.SIGILL: "this build uses instructions that the CPU lacks; see `drover doctor`",
    126: "the engine is not executable; check its mode and that its mount allows programs",
    127: "the engine, or a program it needs, is missing on this node",
}


def start_failure(plan: Plan, code: int, tail: str) -> DroverError:
    """The error for an exit during start-up. It reads files, so call it off the event loop."""
    files = filter(None, (plan.weights, plan.mmproj, plan.draft, *plan.loras))
    known = (row for row in _CAUSES if re.search(row[0], tail, re.I))
    _, cause, permanent = next(known, (None, _BY_CODE.get(code), False))
    if not permanent:
        cause = next(filter(None, map(diagnose_file, files)), cause)
    message = f"the engine for {plan.name} {describe_exit(code)} while starting"
    return (ConfigError if permanent else EngineError)(with_log(message, tail, cause))


def explain(log: str) -> str | None:
    """What a known failure in this log means."""
    return next((cause for pattern, cause, _ in _CAUSES if re.search(pattern, log, re.I)), None)


def with_log(message: str, tail: str, cause: str | None = None) -> str:
    return message + (f": {cause}" if cause else "") + (f"\nIts log ends:\n{tail}" if tail else "")


def diagnose_file(path: Path) -> str | None:
    """Why the engine could not load this file, which its own log does not say."""
    try:
        with path.open("rb") as file:
            start, size = file.read(64), os.fstat(file.fileno()).st_size
    except FileNotFoundError:
        if not path.is_absolute():
            return f"{path} is relative, and the replica runs in {Path.cwd()}; give a full path"
        return f"{path} is not on this node ({os.uname().nodename}); put it on a shared mount"
    except PermissionError:
        return f"the replica's user (uid {os.getuid()}) has no permission to read {path}"
    except OSError as error:
        return f"cannot read {path}: {error.strerror}"
    if start.startswith(b"version https://git-lfs"):
        return f"{path} is a Git LFS pointer, not the model; run `git lfs pull`"
    if not start.startswith(b"GGUF"):
        return f"{path} is not a GGUF file"
    if sys.maxsize < 2**32 and size >= 2**31:
        return f"{path} is too large for a 32-bit system; use a 64-bit one"
    return None
