"""What each client needs in order to use a model. The key is only ever named, never printed."""

import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass

import yaml

_KEY = '"${DROVER_API_KEY:-none}"'


@dataclass(frozen=True)
class Target:
    url: str
    model: str
    context: int
    embedder: str | None = None

    @property
    def reply_tokens(self) -> int:
        """Clients keep this much of the context free."""
        return min(self.context // 4, 32_000)


@dataclass(frozen=True)
class Client:
    settings: Callable[[Target], str]
    instructions: str
    least_context: int
    """Its own first prompt, with room for a few files and the reply."""


def _exports(values: dict[str, object], *keys: str) -> str:
    lines = [f"export {name}={shlex.quote(str(value))}" for name, value in values.items()]
    return "\n".join(lines + [f"export {name}={_KEY}" for name in keys])


def _claude_code(target: Target) -> str:
    # It uses these for background work and subagents.
    tiers = (f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("HAIKU", "SONNET", "OPUS"))
    values: dict[str, object] = {
        "ANTHROPIC_BASE_URL": target.url,
        **dict.fromkeys(("ANTHROPIC_MODEL", *tiers), target.model),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": target.context,
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": target.reply_tokens,
    }
    return _exports(values, "ANTHROPIC_AUTH_TOKEN")


def _codex(target: Target) -> str:
    def text(value: str) -> str:
        return json.dumps(value, ensure_ascii=False)  # TOML reads JSON's strings.

    return f"""\
model = {text(target.model)}
model_provider = "drover"
model_context_window = {target.context}
model_auto_compact_token_limit = {target.context - target.reply_tokens}

[model_providers.drover]
name = "Drover"
base_url = {text(f"{target.url}/v1")}
env_key = "DROVER_API_KEY"
wire_api = "responses\""""


def _opencode(target: Target) -> str:
    limit = {"context": target.context, "output": target.reply_tokens}
    provider = {
        "name": "Drover",
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{target.url}/v1", "apiKey": "{env:DROVER_API_KEY}"},
        "models": {target.model: {"limit": limit}},
    }
    settings = {"model": f"drover/{target.model}", "provider": {"drover": provider}}
    return json.dumps(settings, indent=2)


def _open_webui(target: Target) -> str:
    values: dict[str, object] = {"OPENAI_API_BASE_URL": f"{target.url}/v1"}
    values["DEFAULT_MODELS"] = target.model
    if not target.embedder:
        return _exports(values, "OPENAI_API_KEY")
    # Ollama's route cuts a chunk that is too long for the model, where OpenAI's refuses it.
    values |= {
        "RAG_EMBEDDING_ENGINE": "ollama",
        "RAG_OLLAMA_BASE_URL": target.url,
        "RAG_EMBEDDING_MODEL": target.embedder,
    }
    return _exports(values, "OPENAI_API_KEY", "RAG_OLLAMA_API_KEY")


def _continue(target: Target) -> str:
    def entry(model: str, *roles: str) -> dict[str, object]:
        return {
            "name": model,
            "provider": "openai",
            "model": model,
            "apiBase": f"{target.url}/v1",
            "apiKey": "${{ secrets.DROVER_API_KEY }}",
            "roles": list(roles),
        }

    limits = {"contextLength": target.context, "maxTokens": target.reply_tokens}
    models = [entry(target.model, "chat", "edit", "apply") | {"defaultCompletionOptions": limits}]
    models += [entry(target.embedder, "embed")] if target.embedder else []
    config = {"name": "Drover", "version": "1.0.0", "schema": "v1", "models": models}
    return yaml.safe_dump(config, sort_keys=False).rstrip()


_SET_KEY = "set DROVER_API_KEY to a key, or to any text if the server has none"
CLIENTS = {
    "claude-code": Client(_claude_code, "Run these in a shell, and then `claude`.", 49_152),
    "codex": Client(
        _codex, f"Put this at the top of ~/.codex/config.toml, and {_SET_KEY}.", 32_768
    ),
    "opencode": Client(
        _opencode, f"Save this as ~/.config/opencode/opencode.json, and {_SET_KEY}.", 32_768
    ),
    "open-webui": Client(
        _open_webui,
        "Run these in a shell before Open WebUI's first start. Later, use its admin settings.",
        8192,
    ),
    "continue": Client(
        _continue, f"Save this as ~/.continue/config.yaml. In ~/.continue/.env, {_SET_KEY}.", 8192
    ),
}
