"""Importing Serve in less time and memory. This module itself needs no Ray."""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def lean() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        # Where pandas is installed, Serve loads it only to encode data frames.
        if "pandas" not in sys.modules:
            sys.modules["pandas"] = None  # type: ignore[assignment]
            undo.callback(sys.modules.pop, "pandas")
        # Ray sets this only with the first task, and numpy would start a thread for each core.
        if "OMP_NUM_THREADS" not in os.environ:
            os.environ["OMP_NUM_THREADS"] = "1"
            undo.callback(os.environ.pop, "OMP_NUM_THREADS")
        # Modules never become garbage, so no collection need visit them, now or later.
        gc.disable()
        undo.callback(gc.enable)
        undo.callback(gc.freeze)
        yield
