"""Ray Data stages that add a completion or embedding column to a Dataset."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import orjson

from serve_app.errors import ConfigError
from serve_app.jobs.endpoint import EndpointConfig, find_key, locate

if TYPE_CHECKING:
    from ray.data import Dataset

_UNUSABLE = ("stream", "stream_options", "n", "messages", "prompt", "input", "encoding_format")


def add_completions(
    dataset: "Dataset",
    *,
    model: str,
    column: str = "prompt",
    output: str = "completion",
    system: str | None = None,
    chat: bool = True,
    url: str | None = None,
    tasks: int = 4,
    batch_size: int = 512,
    **params: Any,
) -> "Dataset":
    """Adds `output`, the reply to each row's `column`, and `<output>_error`.

    The column holds lists of messages, or text: a user's message, or with `chat=False` a prompt
    to continue. `params`, such as `max_tokens`, go in every request.
    """
    from serve_app.jobs.columns import Completions

    if system and not chat:
        raise ConfigError("`system` needs chat=True; a plain prompt has no system message")
    stage = Completions(
        _endpoint(url), model, column, output, _checked(params), system=system, chat=chat
    )
    return _mapped(dataset, stage, tasks, batch_size)


def add_embeddings(
    dataset: "Dataset",
    *,
    model: str,
    column: str = "text",
    output: str = "embedding",
    url: str | None = None,
    tasks: int = 4,
    batch_size: int = 2048,
    **params: Any,
) -> "Dataset":
    """Adds `output`, a list of float32 for each row's `column`, and `<output>_error`."""
    from serve_app.jobs.columns import Embeddings

    stage = Embeddings(_endpoint(url), model, column, output, _checked(params))
    return _mapped(dataset, stage, tasks, batch_size)


def _endpoint(url: str | None) -> EndpointConfig:
    # Looked up in the driver, so that a mistake is reported before any task starts.
    return EndpointConfig(locate(url), find_key())


def _checked(params: Mapping[str, Any]) -> Mapping[str, Any]:
    if "api_key" in params:
        raise ConfigError("`api_key` would be sent in every body; set DROVER_API_KEY instead")
    for name in params.keys() & set(_UNUSABLE):
        raise ConfigError(f"`{name}` does not apply: each row's `column` gets one whole result")
    try:
        orjson.dumps(params)
    except orjson.JSONEncodeError as error:
        raise ConfigError(f"the request's parameters must be JSON: {error}") from None
    return params


def _mapped(
    dataset: "Dataset", stage: Callable[[Any], Any], tasks: int, batch_size: int
) -> "Dataset":
    from ray.data import TaskPoolStrategy

    # The tasks only wait for replies. A CPU that they held could keep a replica from starting.
    return dataset.map_batches(
        stage,
        batch_size=batch_size,
        batch_format="pyarrow",
        compute=TaskPoolStrategy(size=tasks),
        num_cpus=0,
    )
