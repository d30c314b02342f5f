from serve_app.engine.supervisor import backoff_s


def test_backoff_doubles_up_to_a_limit():
    assert [backoff_s(n) for n in (1, 2, 3, 4, 9, 10_000)] == [0, 0.5, 1, 2, 30, 30]
