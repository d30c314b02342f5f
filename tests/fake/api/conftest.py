from contextlib import ExitStack

import pytest

from tests.support.local_api import FakeBackend, model, serving


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.delenv("DROVER_API_KEYS", raising=False)
    with ExitStack() as stack:
        yield lambda *models, **settings: stack.enter_context(
            serving(FakeBackend(*models), **{"model": "m"} | settings)
        )


@pytest.fixture
def api(serve):
    return serve(model(facts={"tools": True, "infill": True, "vision": True}))
