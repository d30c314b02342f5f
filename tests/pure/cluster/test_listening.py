import pytest

from serve_app.cluster.state.listening import why_unreachable
from serve_app.cluster.state.views import ClusterState, Node

ONE, TWO = ("10.0.0.1", "10.0.0.1"), ("10.0.0.1", "10.0.0.2")


@pytest.mark.parametrize(
    ("host", "addresses", "every_node", "on_any_node", "refusal"),
    [
        ("0.0.0.0", TWO, True, True, ""),
        ("127.0.0.1", ONE, True, True, ""),
        ("127.0.0.1", TWO, False, False, ""),
        ("127.0.0.1", TWO, True, False, "HeadOnly"),
        ("localhost", TWO, False, True, "no `autoscaling`"),
        ("10.0.0.1", ONE, False, False, "listens on 10.0.0.1"),
        ("::1", ONE, False, False, "listens on ::1"),
    ],
)
def test_which_hosts_haproxy_can_reach(host, addresses, every_node, on_any_node, refusal):
    nodes = tuple(Node("id", {}, {}, address=address) for address in addresses)
    cluster = ClusterState(nodes=nodes, host=host, proxy_on_every_node=every_node)
    reason = why_unreachable(cluster, on_any_node=on_any_node)
    assert refusal in reason and bool(reason) == bool(refusal)
