"""Which hosts work behind Serve's HAProxy.

An ingress replica listens on the config's host. HAProxy looks for it on 127.0.0.1 if that is on
its own node, and otherwise at that node's address.
"""

from serve_app.cluster.state.views import ClusterState

_EVERYWHERE, _LOOPBACK = ("", "0.0.0.0", "::"), ("127.0.0.1", "localhost")
_OR_WITHOUT = "or start Ray without RAY_SERVE_ENABLE_HA_PROXY"


def suits_haproxy(host: str) -> bool:
    return host.lower() in (*_EVERYWHERE, *_LOOPBACK)


def why_unreachable(cluster: ClusterState, *, on_any_node: bool) -> str:
    """Empty if every HAProxy can reach the ingress, which is on the head unless `on_any_node`."""
    host = cluster.host
    if not suits_haproxy(host):
        return (
            f"http_options: host: Serve's HAProxy can't reach an ingress that listens on {host}. "
            f"Use 0.0.0.0 or 127.0.0.1, {_OR_WITHOUT}"
        )
    apart = len({node.address for node in cluster.nodes}) > 1
    if host in _EVERYWHERE or not (apart and (on_any_node or cluster.proxy_on_every_node)):
        return ""
    return (
        f"http_options: host: on {host}, an ingress is out of reach of the HAProxy on any other "
        "node. Use 0.0.0.0 with API keys; or set `proxy_location: HeadOnly` and give the ingress "
        f"no `autoscaling`; {_OR_WITHOUT}. Serve takes a new host or location only after "
        "`serve shutdown`"
    )
