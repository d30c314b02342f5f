"""The examples in docs/jobs.md that need a cluster."""

import json

import pyarrow.parquet as pq
import pytest

from tests.support.batches import read_results
from tests.support.examples import examples, run_shell

EXAMPLES = examples("jobs.md")
# These nodes were not started with the virtual environment active, so a job is told its PATH.
WITH_PATH = """
ray() {
  command ray "$1" "$2" --runtime-env-json "{\\"env_vars\\": {\\"PATH\\": \\"$PATH\\"}}" "${@:3}"
}
"""


@pytest.fixture
def env(shared):
    """With RAY_ADDRESS set, no example can start a cluster of its own."""
    env = {name: value for name, value in shared.env.items() if name != "DROVER_URL"}
    return env | {"RAY_ADDRESS": shared.address, "RAY_API_SERVER_ADDRESS": shared.dashboard}


def only_text(path):
    (result,) = read_results(path)
    assert (result["custom_id"], result["error"]) == ("a", None)
    return result["response"]["body"]["choices"][0]["text"]


def test_a_submitted_job_finds_the_endpoint(shared, env, tmp_path):
    log = run_shell(WITH_PATH + EXAMPLES["job"], tmp_path, env)
    assert f"requests to {shared.url}" in log and "1 succeeded, 0 failed" in log
    assert only_text(tmp_path / "stories.out.jsonl")


def test_a_config_brings_up_its_models_and_takes_only_those_down(shared, env, tmp_path):
    engines = shared.engines("smollm2")
    run_shell(EXAMPLES["config"], tmp_path, env)
    assert only_text(tmp_path / "night.out.jsonl")
    assert shared.details()["applications"].keys() == shared.apps.keys()
    assert shared.engines("smollm2") == engines


def test_clients_and_stages(env, tmp_path):
    # One driver for both, since each takes seconds to start.
    report = "import json; Path('seen.json').write_text(json.dumps([models, answer, vector]))"
    (tmp_path / "job.py").write_text("\n".join([EXAMPLES["client"], EXAMPLES["data"], report]))
    run_shell("python job.py", tmp_path, env)

    models, answer, vector = json.loads((tmp_path / "seen.json").read_text())
    assert {"smollm2", "minilm"} <= set(models)
    assert answer and len(vector) == 384
    rows = pq.read_table(tmp_path / "answers").to_pylist()
    assert sorted(row["question"] for row in rows) == ["Name a city.", "Name a colour."]
    for row in rows:
        assert row["completion"] and len(row["embedding"]) == 384
        assert (row["completion_error"], row["embedding_error"]) == (None, None)
