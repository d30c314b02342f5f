"""Names what an engine's replies depend on, so that one is continued only on its like."""

import hashlib

from serve_app.engine.options.plan import Plan
from serve_app.engine.options.user_args import split_options

# The flags that begin like this change the weights, or how a chat is written and read.
_FLAGS = (
    "--lora",
    "--control-vector",
    "--override-kv",
    "--chat-template",
    "--no-jinja",
    "--reasoning",
    "-rea",
)


def revision(plan: Plan, template: str) -> str:
    """It is the same on every node and engine build, and for any `slots` or `context`."""
    options = [o for o in split_options(plan.config.engine_args) if o[0].startswith(_FLAGS)]
    parts = plan.content_id or str(plan.weights), template, options
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
