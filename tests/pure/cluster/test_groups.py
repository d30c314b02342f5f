from serve_app.cluster.state.views import ACCELERATOR_LABEL, Node, Requirements, unplaceable
from serve_app.config.model import ModelConfig


def test_labels_pick_the_first_node_and_the_accelerator_all_of_them():
    args = {"nodes": 3, "trusted_network": True, "gpus": 1, "accelerator_type": "L4"}
    need = Requirements.of(ModelConfig(source="a/b", node_labels={"disk": "big"}, **args))

    def node(kind="L4", gpus=1, **labels):
        return Node("n", {"CPU": 4, "GPU": gpus}, {}, {ACCELERATOR_LABEL: kind} | labels)

    first = node(disk="big")
    assert unplaceable(need, (first, node(), node())) == ""
    assert "disk=big" in unplaceable(need, (node(), node(), node()))
    for unfit in (node("T4"), node(gpus=0)):
        reason = unplaceable(need, (first, node(), unfit))
        assert "`nodes: 3`" in reason
        assert "L4 each, and the cluster has 2" in reason
