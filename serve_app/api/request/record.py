"""What is known of one inference request once it has ended. It never holds prompt text."""

from dataclasses import dataclass

CLIENT_LEFT = 499


@dataclass(slots=True)
class RequestRecord:
    request_id: str
    route: str
    model: str = ""
    """The application's name, whichever alias was asked for. Empty if unknown."""
    key: str = ""
    """The API key's name. Empty without one."""
    status: int = 200
    """The outcome: an error's status even if a stream had begun with 200, or 499 for a hang-up."""
    code: str = ""
    replica: str = ""
    """The last replica that took the request."""
    queued_s: float = 0.0
    first_token_s: float | None = None
    """From arrival. For a reply that is not streamed, it follows from the engine's timings."""
    duration_s: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """The part of `prompt_tokens` that came from a cache."""
    generated_tokens: int = 0
    failovers: int = 0
    background: bool = False
