"""What several replicas share: one download, one commit, and the right conversations."""

from tests.support.api_clients import CHAT, user
from tests.support.cluster import model_app
from tests.support.hub import Hub


def test_replicas_on_two_nodes_share_a_download_and_keep_their_conversations(
    cluster, chat_gguf, tmp_path
):
    with Hub() as hub:
        hub.publish("team/tiny", {"tiny-Q8_0.gguf": chat_gguf})
        env = hub.env(tmp_path) | {"HF_HUB_OFFLINE": "0"}
        app = model_app("pair", source="team/tiny", replicas=(2, 2), env=env)
        cluster.put(app | {"deployments": [{"name": "Replica", "max_replicas_per_node": 1}]})
        view = cluster.ready("pair", 2)
        assert hub.downloads["team/tiny/tiny-Q8_0.gguf"] == 1
    assert len({replica.node for replica in view.running}) == 2
    assert [key for key in cluster.stored().keys if key.startswith(f"pin/pair/{view.digest}/")]

    clients = cluster.clients("pair")
    histories = [user(f"Topic {n}. Tell me about the number {n}.") for n in range(12)]
    homes = {}
    for turn in range(3):
        for number, history in enumerate(histories):
            reply = clients.post(CHAT, messages=history, max_tokens=2)
            replica = reply.headers["x-drover-replica"]
            assert homes.setdefault(number, replica) == replica, f"turn {turn} moved"
            history += [reply.json()["choices"][0]["message"], *user("More.")]
    keyed = [
        clients.post(CHAT, messages=user(f"Hi {n}"), prompt_cache_key="team", max_tokens=1)
        for n in range(8)
    ]
    assert len({reply.headers["x-drover-replica"] for reply in keyed}) == 1
