import subprocess
import sys

import serve_app
from serve_app.cluster.ray_compat import workers
from serve_app.cluster.scaling import preload
from serve_app.cluster.state.records import WORKER_ENV_VARIABLE


def test_equal_environments_share_a_spare_and_others_do_not():
    first, same, other = (preload.variables({"env_vars": {"A": value}}) for value in "112")
    assert first == same and first[WORKER_ENV_VARIABLE] != other[WORKER_ENV_VARIABLE]


def test_an_applications_own_hook_is_left_alone():
    assert preload.variables({"env_vars": {workers.hook_variable(): "theirs.run"}}) == {}


def test_there_is_no_hook_where_a_new_worker_would_find_another_copy(monkeypatch, tmp_path):
    monkeypatch.setattr(serve_app, "__file__", str(tmp_path / "serve_app/__init__.py"))
    assert preload.variables({}) == {}


def test_serve_is_imported_without_pandas_which_stays_importable():
    script = """
import gc, os, sys
from serve_app.cluster.scaling import preload, spare_worker
spare_worker.claim, spare_worker.watch = lambda: True, lambda chosen: None  # These need a cluster.
os.environ.pop("OMP_NUM_THREADS", None)
preload.run()
assert "serve_app.cluster.deployments.replica" in sys.modules and "pandas" not in sys.modules
assert gc.isenabled() and "OMP_NUM_THREADS" not in os.environ
import pandas
"""
    subprocess.run([sys.executable, "-c", script], check=True)
