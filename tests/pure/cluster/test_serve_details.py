import pytest

from serve_app.cluster.state.gcs_store import StoredState
from serve_app.cluster.state.serve_details import MARK, cluster_state
from tests.support.cluster_states import NODES


def stale_keys(asked, effective, most=1):
    """With one model whose `args` ask for a minimum, which an override may change."""
    args = {"source": "m.gguf", "autoscaling": {"min_replicas": asked, "max_replicas": most}}
    root = {"deployment_config": {"user_config": {MARK: args}}}
    scaling = {"autoscaling_config": {"min_replicas": effective}}
    replica = {"deployment_config": scaling, "replicas": [], "target_num_replicas": effective}
    app = {"status": "RUNNING", "last_deployed_time_s": 0}
    app["deployments"] = {"Model": root, "Replica": replica}
    details = {"applications": {"m": app}, "http_options": {"host": "127.0.0.1", "port": 1}}
    stored = StoredState(keys=("spare/lost-node", f"spare/{NODES[0].id}"))
    return cluster_state(details, stored, NODES, ()).stale_keys


@pytest.mark.parametrize(
    ("asked", "effective", "most"), [(0, 0, 1), (0, 2, 1), (1, 0, 1), (1, 1, 2)]
)
def test_a_spare_stays_while_anything_would_ask_for_it_again(asked, effective, most):
    assert stale_keys(asked, effective, most) == ("spare/lost-node",)


def test_a_spare_goes_when_no_model_scales():
    assert len(stale_keys(1, 1)) == 2
