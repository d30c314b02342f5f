"""Which models a key may use, and which one a name means."""

from collections.abc import Sequence
from dataclasses import dataclass

from serve_app.api.access.keys import Key
from serve_app.api.backend import ModelInfo
from serve_app.config.ingress import IngressConfig
from serve_app.config.model import Task
from serve_app.errors import BadRequest, Forbidden, NotFound

_ROUTE_FOR = {
    "generate": "/v1/chat/completions or /v1/completions",
    "embed": "/v1/embeddings",
    "rerank": "/v1/rerank",
}


@dataclass(frozen=True, slots=True)
class Catalog:
    _models: Sequence[ModelInfo]
    _key: Key
    _config: IngressConfig

    def visible(self) -> list[ModelInfo]:
        return sorted(filter(self._allowed, self._models), key=lambda model: model.name)

    def choose(self, name: str, task: Task | None = None) -> ModelInfo:
        """The model for a request that names `name`, which may be empty."""
        model = self.named(name) if name else None
        if not model and (not name or self._config.any_model_name):
            if self._config.default_model:
                name = self._config.default_model
                model = self.named(name)
            else:
                fitting = [m for m in self.visible() if not task or m.task in (task, None)]
                model = fitting[0] if len(fitting) == 1 else None
        if model:
            return model
        known = ", ".join(each.name for each in self.visible()) or "none yet"
        if not name:
            raise BadRequest(f"'model' is required. The models are: {known}.", param="model")
        raise NotFound(
            f"The model '{name[:200]}' does not exist. The models are: {known}.",
            code="model_not_found",
            param="model",
        )

    def check_allowed(self, model: ModelInfo) -> None:
        if not self._allowed(model):
            raise Forbidden(f"This API key may not use the model '{model.name}'.", param="model")

    def _allowed(self, model: ModelInfo) -> bool:
        names = self._key.models
        return names is None or not names.isdisjoint((model.name, *model.config.aliases))

    def named(self, name: str) -> ModelInfo | None:
        # Ollama's clients add the default tag to a name or leave it out, and name the Hub's host.
        other = name.removesuffix(":latest") if ":" in name else f"{name}:latest"
        forms = (name, other, name.removeprefix("hf.co/"), other.removeprefix("hf.co/"))
        return next(filter(None, map(self._exactly, forms)), None)

    def _exactly(self, name: str) -> ModelInfo | None:
        by_alias = (model for model in self._models if name in model.config.aliases)
        return next((m for m in self._models if m.name == name), None) or next(by_alias, None)


def check_task(name: str, actual: Task | None, wanted: Task | None) -> None:
    if actual and wanted and actual != wanted:
        raise BadRequest(
            f"This route needs a model whose task is '{wanted}', but that of '{name}' is "
            f"'{actual}'. Use {_ROUTE_FOR[actual]} with it.",
            code="wrong_task",
            param="model",
        )
