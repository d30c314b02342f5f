"""A line fails only for a fault of its own. Any other stops the run, to be resumed."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.batch_endpoint import failure
from tests.support.batches import prompts
from tests.support.waiting import soon

IMPATIENT = ("--patience", "0.05")
OUTAGES = {
    "bad key": lambda: failure(401, "invalid_api_key"),
    "forbidden": lambda: failure(403, "model_not_allowed", "model"),
    "no such model": lambda: failure(404, "model_not_found", "model"),
    "wrong task": lambda: failure(400, "wrong_task", "model"),
    "cannot start": lambda: failure(503, "model_unavailable"),
    "no replica": lambda: failure(503, "queue_timeout"),
    "broken": lambda: failure(500, "engine_error"),
    "redirect": lambda: failure(307, "moved", location="/v1/completions"),
    "dropped": lambda: "drop",
}


@pytest.mark.parametrize("outage", OUTAGES)
@pytest.mark.parametrize("after", [0, 10])
def test_an_outage_writes_no_errors_and_the_next_run_finishes(batch, endpoint, outage, after):
    batch.write(*prompts(60))
    endpoint.replicas = 0
    endpoint.fault = lambda body: OUTAGES[outage]() if len(endpoint.answered) >= after else None
    printed = batch.run(*IMPATIENT, status=1)
    assert ("connection broke" if outage == "dropped" else "it said") in printed.err
    assert batch.written() <= after and len(endpoint.seen) < 50
    endpoint.fault = lambda body: None
    batch.run()
    batch.assert_complete(60)


def test_no_endpoint(batch, endpoint):
    batch.write(*prompts(3))
    endpoint.stop()
    assert f"nothing answers at {endpoint.url}" in batch.run(*IMPATIENT, status=1).err
    assert not batch.out.exists()


def test_an_endpoint_that_restarts_is_waited_for(batch, endpoint):
    batch.write(*prompts(40))
    endpoint.allowance = 10
    gone = threading.Event()

    def restart():
        soon(lambda: batch.written() == 10)
        endpoint.stop()
        endpoint.allowance = float("inf")
        endpoint.fault = lambda body: None if gone.is_set() else gone.set() or failure(404)
        endpoint.start()

    with ThreadPoolExecutor() as pool:
        pool.submit(restart)
        assert "waiting: it said failed" in batch.run().err
    batch.assert_complete(40)


@pytest.mark.parametrize(
    ("fault", "code", "attempts"),
    [
        (lambda: failure(500, "engine_error"), "engine_error", 4),
        (lambda: "drop", "connection_lost", 4),
        (
            lambda: failure(503, "failover_exhausted", x_should_retry="false"),
            "failover_exhausted",
            2,
        ),
    ],
)
@pytest.mark.parametrize("others", [0, 5])
def test_a_request_that_alone_fails_becomes_an_error(
    batch, endpoint, fault, code, attempts, others
):
    batch.write(*prompts(others + 1))
    endpoint.fault = lambda body: fault() if body["prompt"] == "p0" else None
    assert f"{others} succeeded, 1 failed" in batch.run(*IMPATIENT, status=1).out
    assert batch.errors()[1]["error"]["code"] == code
    assert endpoint.prompts().count("p0") == attempts


def test_a_passing_failure_is_retried(batch, endpoint):
    batch.write(*prompts(20))
    endpoint.fault = lambda b: failure(502) if endpoint.prompts().count(b["prompt"]) < 3 else None
    batch.run()
    batch.assert_complete(20)


def test_an_endpoint_that_fails_all_real_work_stops_the_run(batch, endpoint):
    batch.write(*prompts(500))
    endpoint.fault = lambda body: None if body["prompt"] == "Hi" else failure(500)
    assert "keeps failing" in batch.run("--patience", "0.01", status=1).err
    assert batch.written() == 20


def test_a_silent_endpoint_is_not_waited_for_for_ever(batch, endpoint):
    batch.write(*prompts(2))
    endpoint.allowance = 0
    assert "No reply in 0.05 s" in batch.run("--timeout", "0.05", *IMPATIENT, status=1).err
    assert not batch.out.exists()


@pytest.mark.parametrize(("count", "errors"), [(2, 2), (100, 0)])
def test_an_unknown_model_is_a_lines_fault_only_when_few_name_it(batch, endpoint, count, errors):
    batch.write(*prompts(count, model="typo"), *prompts(3, count))
    endpoint.fault = lambda b: (
        failure(404, "model_not_found", "model") if b["model"] != "m" else None
    )
    printed = batch.run(*IMPATIENT, status=1)
    assert (f"3 succeeded, {errors} failed" if errors else "0 failed, 103 still") in printed.out
