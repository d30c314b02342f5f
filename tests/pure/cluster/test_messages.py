import pickle
from types import SimpleNamespace

from serve_app.cluster.routing import messages


def test_a_deadline_arrives_with_the_time_that_was_left_whatever_the_receivers_clock(monkeypatch):
    clock = SimpleNamespace(monotonic=iter([100, 104, 9000, 9001]).__next__)
    monkeypatch.setattr(messages, "time", clock)
    sent = pickle.dumps(messages.Deadline(10))
    assert pickle.loads(sent).left_s() == 5
