from dataclasses import replace

from serve_app.api.status.document import Status
from serve_app.cli.status_table import Rates, table
from serve_app.cluster.state.status import status_of
from serve_app.cluster.state.views import ClusterState, ReplicaView
from tests.support.cluster_states import CPU, cluster_of, replica, traffic, varied, view


def rows(status, rates=None):
    return [" ".join(line.split()) for line in table(status, rates).plain.splitlines()]


def test_each_model_has_its_state_and_the_reason():
    assert [(m.name, m.state, m.reason) for m in status_of(varied("no memory")).models] == [
        ("broken", "failed", "no memory"),
        ("chat", "ready", ""),
        ("embed", "asleep", "the next request wakes it"),
        ("large", "waiting", "no node has 8 GPU"),
        ("loading", "starting", "loading m.gguf"),
        ("yielded", "idle", "it gave its place to loading"),
    ]


def test_load_adds_up_over_replicas_and_ingresses():
    chat = status_of(varied()).models[1]
    assert (chat.running_replicas, chat.busy_slots, chat.slots, chat.in_flight) == (2, 4, 8, 5)
    assert {name: t.generated_tokens for name, t in chat.totals.items()} == {"i1": 1000, "i2": 500}


def test_replicas_that_come_and_go_are_listed_and_have_no_slots():
    leaving = replace(replica("c", CPU, busy=2), running=False, stopping=True, outdated=True)
    status = status_of(cluster_of(view("m", ReplicaView("a"), ReplicaView("b", node="n"), leaving)))
    (model,) = status.models
    assert [r.state for r in model.replicas] == ["pending", "starting", "draining"]
    assert (model.slots, model.busy_slots, model.replicas[2].busy_slots) == (0, 0, 2)
    assert "m/c draining (old config) 2" in "".join(rows(status))


def test_the_source_stays_out_since_it_may_hold_a_secret():
    assert "secret" not in status_of(varied()).model_dump_json()


def test_a_later_releases_document_can_be_read():
    later = '{"version": 1, "new": 1, "models": [{"name": "m", "state": "new", "new": 2}]}'
    assert "m new 0 0/0 0 0" in rows(Status.model_validate_json(later))


def test_the_table_shows_every_process_and_reason():
    shown = rows(status_of(varied()), {"chat": 12.34})
    for row in (
        "chat ready 2 4/8 5 15 12.3",
        "chat/r2 ready 1 10.0.0.1 b100 4 threads, cores 0-2,5",
        "10.0.0.2 b100 GPU 0,1, 1 thread",
        "large/r5 pending 0 - - -",
        "unknown model architecture",
        "2 nodes, 12 of 48 CPUs reserved, 2.5 of 4 GPUs reserved, 2 ingress replicas",
    ):
        assert row in shown


def test_the_table_says_what_is_missing():
    assert rows(status_of(ClusterState())) == ["No models."]
    assert "No ingress is running" in rows(status_of(replace(varied(), ingresses={})))[-1]


def test_text_cannot_steer_the_terminal():
    text = "[red]\x1b[2J\x9b"
    shown = table(
        status_of(cluster_of(view(text, replica("r", state="failed", reason=text))))
    ).plain
    assert shown.replace("\n", "").isprintable()
    assert shown.count(r"[red]\x1b[2J\x9b") == 4


def test_rates_survive_ingresses_that_come_go_and_lag():
    rates = Rates()

    def at(now, **tokens):
        usage = traffic("m", **{name: (0, 0, count) for name, count in tokens.items()})
        return rates.update(status_of(cluster_of(view("m"), traffic=usage)), now).get("m")

    assert at(0, a=5000, b=9000) is None
    assert at(1, a=5010, b=9010) == 20
    assert at(2, a=5030) == 20
    assert at(3, a=5050, c=700) == 20
    assert at(4, a=5030, c=720) == 20
    assert at(5, a=5070, c=720) == 20
    assert at(15, a=5070, c=720) == 0
