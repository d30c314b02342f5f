"""The `args` of the ingress application."""

from typing import Any

from pydantic import Field

from serve_app.config.settings import Settings
from serve_app.config.units import Count, Names, Number, Size, Text


class Limits(Settings):
    max_body: Size = 64 * 2**20
    """The largest request body."""
    max_depth: Count = Field(default=128, ge=8, le=250)
    """The deepest nesting of JSON in a request."""
    max_inputs: Count = Field(default=4096, ge=1)
    """The most messages, prompts, embedding inputs or documents in a request."""
    max_values: Count = Field(default=1_000_000, ge=1000)
    """The most JSON values in a request. Each token of a token array is one."""
    max_buffered: Size = 512 * 2**20
    """The most bytes of request bodies that one ingress replica holds. More get a 429."""
    max_file: Size = 200 * 2**20
    """The largest file that can be uploaded."""
    client_timeout_s: Number = Field(default=120, gt=0)
    """How long a client may take to send its body, or leave a reply unread."""


class IngressConfig(Settings):
    default_model: Text | None = None
    """The model for requests that name none."""
    any_model_name: bool = False
    """Send requests for unknown models to `default_model` instead of answering 404."""
    api_keys_file: Text | None = None
    """A YAML file of named keys and their limits, reloaded when it changes."""
    allow_unauthenticated: bool = False
    """Serve without keys on a host other than loopback."""
    state_dir: Text | None = None
    """A folder for [usage, responses, files and batches](state.md). Without one, or
    `DROVER_DATABASE_URL`, nothing is stored."""
    store_responses: bool = False
    """Store each response whose request does not say `store: false`."""
    responses_max_age_s: Number = Field(default=30 * 86400, gt=0)
    """How long a stored response is kept."""
    cors_origins: Names = ()
    """Origins that browsers may call from. CORS is off without any."""
    allow_image_urls: bool = False
    """Let engines fetch `http(s)` image URLs, from any address that they can reach."""
    limits: Limits = Limits()
    """Caps on one request."""
    keepalive_s: Number = Field(default=5, ge=0)
    """Send an SSE comment when a stream has been silent this long. 0 turns that off."""
    autoscaling: dict[str, Any] = Field(default_factory=dict)
    """Serve's own `autoscaling_config` fields for the ingress. By default it has one replica."""
    drain_timeout_s: Number = Field(default=600, ge=0)
    """How long running requests may take to finish when an ingress replica stops."""
