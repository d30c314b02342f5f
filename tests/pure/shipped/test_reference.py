"""docs/configuration.md follows the code."""

from serve_app.config.ingress import IngressConfig
from serve_app.config.model import ModelConfig
from tests.support import reference


def test_the_page_is_current():
    assert reference.PAGE.read_text() == reference.page(), f"run {reference.COMMAND}"


def test_every_variable_is_described():
    assert reference.variables_in_source() == reference.VARIABLES.keys()


def test_every_key_is_described():
    page = reference.page()
    for model in (ModelConfig, IngressConfig):
        for name, field in model.model_fields.items():
            assert field.description and f"| `{name}` |" in page, name
    assert "| `staging.max_size` | size | `100GiB` |" in page
    assert "| `context` | tokens or `auto` |" in page
    assert "| `total_context` | tokens, at least 0 |" in page
