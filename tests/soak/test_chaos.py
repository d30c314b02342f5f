import pytest

from tests.support.network import run_apart


@pytest.mark.timeout(0)
def test_no_request_is_lost(chat_gguf, embed_gguf):
    run_apart("tests/soak/chaos.py")
