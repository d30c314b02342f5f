import pytest

from tests.support.network import run_apart


@pytest.mark.timeout(900)
def test_nodes_on_a_network(chat_gguf):
    run_apart("tests/real/launcher/on_a_network.py")
