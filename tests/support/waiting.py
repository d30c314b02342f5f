"""Waiting for a condition, never for a fixed time."""

import time


def until(condition, timeout_s=90, what=None):
    """Returns the condition's first true value. `what` describes the state on failure."""
    began = time.monotonic()
    while True:
        asked = time.monotonic()
        if value := condition():
            return value
        now = time.monotonic()
        assert now - began < timeout_s, f"never happened: {what() if what else condition}"
        # Asking a cluster is slow, and takes the CPU from what is being waited for.
        time.sleep(min(0.15, max(0.005, 20 * (now - asked))))


def soon(condition, timeout_s=20):
    """For what starts no Ray worker."""
    return until(condition, timeout_s)
