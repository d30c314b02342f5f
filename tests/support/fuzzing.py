"""Feeds seeded cases to a parser, in a child process with caps on CPU time and memory.

    fuzz(parse, lambda rng: mutate_json(rng, SAMPLE), clear=ConfigError)

FUZZ_CASES sets the number of cases, and FUZZ_SEED the first seed. Hypothesis does not fit here,
because it can't outlive a case that hangs in C code or takes all memory.
"""

import copy
import json
import mmap
import os
import random
import re
import reprlib
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, NamedTuple, TypeVar

import psutil

Case = TypeVar("Case")
Errors = type[BaseException] | tuple[type[BaseException], ...]

MOST_FAULTS = 10

NUMBERS = [0, 1, -1, 2, 127, 255, 256, 65535, 2**31 - 1, 2**31, 2**32 - 1, 2**60, 2**63, 2**64 - 1]
WORDS = [
    *"\0\n\r\t \"'\\/:@#?%$*.,;=-+|&[]{}()<>~²٣ß\u2028\ufeff\U0001f600\ud800",
    *("..", "//", "://", '"""', "\r\n", "%00", "${", "{{", "}}", "-1", "1e999", "nan", "null"),
    "9" * 5000,
]
VALUES: list[Any] = [
    *(None, True, False, 0.5, -0.0, 1e308, "", " ", "0", "\0", "\ud800", "x" * 5000),
    *([], {}, [None], [[]], [{}], [""], {"": None}, {"type": None}, -(2**63), 10**30),
    *NUMBERS,
]
DEEP = "[" * 1000 + "]" * 1000
"""JSON that orjson reads, and that is too deep for Python to print."""


class Outcome(NamedTuple):
    """How many cases gave a result, and how many a clear error."""

    accepted: int
    refused: int


def fuzz(
    parse: Callable[[Case], object],
    make: Callable[[random.Random], Case],
    *,
    clear: Errors = (),
    cases: int = 300,
    cpu_s: float = 10,
    memory_mib: int = 512,
) -> Outcome:
    """Fails if `parse(make(Random(seed)))` breaks a cap, or raises anything but a `clear` error.

    The caps hold for each case. `make` must depend on nothing but its generator, since it is
    called again to show a failing input. `parse` may assert things about its own result.
    """
    first = int(os.environ.get("FUZZ_SEED", 0))
    end = first + int(os.environ.get("FUZZ_CASES", cases))
    # The child's progress, which outlives it: its seed, then the two counts of an Outcome.
    progress = memoryview(mmap.mmap(-1, 24)).cast("q")
    faults: dict[str, str] = {}

    def run_cases(seeds: range) -> None:
        most_mib = _cap_memory(memory_mib)
        # This signal's default action ends the process, even inside a C function.
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        for seed in seeds:
            progress[0] = seed
            signal.setitimer(signal.ITIMER_PROF, cpu_s)
            case = make(random.Random(seed))
            try:
                parse(case)
                progress[1] += 1
            except clear as error:
                assert str(error).strip(), f"{error!r} names no cause"
                progress[2] += 1
            assert _peak_mib() <= most_mib, f"took more than {memory_mib} MiB"

    while first < end and len(faults) < MOST_FAULTS:
        fault = _in_child(run_cases, range(first, end))
        if fault is None:
            break
        seed = progress[0]
        # Faults that are raised in the same place are shown once.
        place = "".join(line for line in fault.splitlines() if line.startswith("  File")) or fault
        case = _shown(make(random.Random(seed)))
        faults.setdefault(place, f"FUZZ_SEED={seed} FUZZ_CASES=1\ninput: {case}\n{fault}")
        first = seed + 1
    if faults:
        raise AssertionError("\n\n".join(faults.values()))
    return Outcome(progress[1], progress[2])


def _in_child(run: Callable[[range], None], seeds: range) -> str | None:
    """What went wrong in a forked `run(seeds)`, if anything did."""
    with tempfile.TemporaryFile("w+", errors="backslashreplace") as report:
        with warnings.catch_warnings():
            # Python warns of a fork beside threads, and the child uses none of them.
            warnings.simplefilter("ignore", DeprecationWarning)
            pid = os.fork()
        if pid == 0:
            _run_and_exit(run, seeds, report)
        try:
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        except BaseException:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            raise
        report.seek(0)
        if code == -signal.SIGPROF:
            return "broke the cap on CPU time"
        return (report.read() or f"the process ended with {code}") if code else None


def _run_and_exit(run: Callable[[range], None], seeds: range, report: IO[str]) -> None:
    code = 1
    try:
        run(seeds)
        code = 0
    except BaseException:
        lines = traceback.format_exc(limit=-6, chain=False).splitlines()
        report.write("\n".join(line[:300] for line in lines[:40]))
        report.flush()
    finally:
        os._exit(code)


def _cap_memory(memory_mib: int) -> float:
    """Returns the highest peak that is allowed."""
    if sys.platform == "linux":
        # This only protects the machine. Threads reserve much that they never use.
        most = psutil.Process().memory_info().vms + ((memory_mib + 2048) << 20)
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
    return _peak_mib() + memory_mib


def _peak_mib() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def _shown(case: object) -> str:
    shown = reprlib.Repr()
    shown.maxlevel = 8
    shown.maxdict = shown.maxlist = shown.maxtuple = 30
    shown.maxstring = shown.maxother = 600
    return shown.repr(case)[:3000]


def mutate_bytes(rng: random.Random, data: bytes, words: Sequence[bytes] = ()) -> bytes:
    """`data` with a few changes: to bits, to little-endian numbers, or to whole pieces."""
    for _ in range(rng.randint(1, 3)):
        at = rng.randint(0, len(data))
        kind = rng.randrange(4)
        if kind == 0 and at < len(data):
            data = data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]
        elif kind == 1:
            size = rng.choice((1, 4, 8))
            number = rng.choice(NUMBERS) % 256**size
            data = data[:at] + number.to_bytes(size, "little") + data[at + size :]
        else:
            word = rng.choice(words) if words and rng.random() < 0.5 else rng.randbytes(2)
            data = _splice(rng, data, word)
    return data


def mutate_text(rng: random.Random, text: str, words: Sequence[str] = ()) -> str:
    """`text` with a few changes. `words` are those of its language. It may get lone surrogates."""
    for _ in range(rng.randint(1, 3)):
        text = _splice(rng, text, rng.choice(words if words and rng.random() < 0.5 else WORDS))
    return text


def _splice(rng: random.Random, whole: Any, word: Any) -> Any:
    start = rng.randint(0, len(whole))
    end = min(len(whole), start + rng.choice((0, 0, 1, 2, 8, 40)))
    kind = rng.randrange(12)
    if kind == 0:
        return whole[:start]
    if kind == 1:
        # A long run shows work that grows faster than the input, and deep recursion.
        piece = whole[start:end] or word
        word = piece * (rng.choice((100, 5000, 100_000)) // max(1, len(piece)))
    elif kind < 4:
        word = whole[:0]
    return whole[:start] + word + whole[end:]


def mutate_json(rng: random.Random, value: Any, words: Sequence[str] = ()) -> Any:
    """A copy of `value` in which a few parts are dropped, moved, nested, edited or replaced."""
    root = [copy.deepcopy(value)]
    for _ in range(rng.randint(1, 3)):
        places = list(_places(root))
        parent, key = rng.choice(places)
        old = parent[key]
        kind = rng.randrange(8)
        if kind == 0 and parent is not root:
            del parent[key]
        elif kind == 1:
            other, other_key = rng.choice(places)
            parent[key] = copy.deepcopy(other[other_key])
        elif kind == 2:
            parent[key] = rng.choice(([old], [old, copy.deepcopy(old)], {str(key): old}))
        elif kind in (3, 4) and isinstance(old, str):
            parent[key] = mutate_text(rng, old, words)
        elif kind in (3, 4) and isinstance(old, dict):
            old[rng.choice(words or WORDS)] = copy.deepcopy(rng.choice(VALUES))
        else:
            parent[key] = copy.deepcopy(rng.choice([*VALUES, *words]))
    return root[0]


def json_text(rng: random.Random, value: Any, words: Sequence[str] = ()) -> str:
    """`value` as damaged text. Most is still JSON, and some is deeply nested."""
    if rng.random() < 0.2:
        return mutate_text(rng, json.dumps(value), words)
    text = json.dumps(mutate_json(rng, value, [*words, *["DEEP"] * 4]))
    return re.sub(r'"DEEP"(?!:)', rng.choice((DEEP, DEEP[700:-700])), text)


def _places(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])
