"""The sources in a model's config: its weights, projector, draft model and adapters."""

from dataclasses import dataclass, replace

from serve_app.config.model import ModelConfig
from serve_app.store.choice import Role
from serve_app.store.source import HubSource, Source, parse_source


@dataclass(frozen=True)
class ModelPart:
    source: Source
    role: Role
    with_projector: bool = False


@dataclass(frozen=True)
class ModelParts:
    model: ModelPart
    projector: ModelPart | None
    draft: ModelPart | None
    loras: tuple[ModelPart, ...]

    @property
    def all(self) -> list[ModelPart]:
        return [part for part in (self.model, self.projector, self.draft, *self.loras) if part]


def parts_of(config: ModelConfig) -> ModelParts:
    main = parse_source(config.source, config.revision)
    return ModelParts(
        model=ModelPart(main, "model", with_projector=config.mmproj is None),
        projector=ModelPart(_extra(config.mmproj, main), "projector") if config.mmproj else None,
        draft=ModelPart(_extra(config.draft, main), "model") if config.draft else None,
        loras=tuple(ModelPart(_extra(text, main), "adapter") for text in config.lora),
    )


def _extra(text: str, main: Source) -> Source:
    """A projector, draft or adapter in the model's own repository shares its revision."""
    source = parse_source(text)
    if (
        isinstance(source, HubSource)
        and isinstance(main, HubSource)
        and source.repo.lower() == main.repo.lower()
    ):
        return replace(source, revision=source.revision or main.revision)
    return source
