"""`drover bundle`"""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from serve_app.cli.output import say, warn
from serve_app.cli.packing import check_target, contents, pack
from serve_app.cluster.planning.fetch import fetch
from serve_app.config.bundle import MANIFEST, Bundle, BundleError, active_bundle
from serve_app.config.checksum import sha256_of
from serve_app.config.file import ServeFile, load
from serve_app.config.paths import absolute
from serve_app.config.variables import variable
from serve_app.engine.build.libraries import GPU_BACK_END
from serve_app.engine.install.find import find_engine
from serve_app.engine.options.template import looks_like_path
from serve_app.errors import ConfigError, DroverError
from serve_app.store.bundled import missing_parts
from serve_app.store.parts import ModelPart, parts_of
from serve_app.store.request import ModelFiles

_MOST_FAULTS = 40


def bundle(
    config: Annotated[Path, typer.Argument(help="A Serve YAML file.")],
    folder: Annotated[Path, typer.Argument(help="The bundle: a new or empty folder.")],
    verify: Annotated[
        bool,
        typer.Option("--verify", help="Write nothing: check an existing bundle's checksums."),
    ] = False,
) -> None:
    """Export a config's engines and models. Prints the folder, for DROVER_BUNDLE."""
    file, folder = load(config), Path(os.path.realpath(folder))
    if not file.models:
        raise ConfigError(f"{config} has no models, so there is nothing to bundle")
    if verify:
        _verify(file, Bundle.open(folder))
    else:
        _export(file, folder)
    for warning in _warnings(file, Bundle.open(folder)):
        warn(warning)
    say(f"The bundle is whole. Its {MANIFEST} has the SHA-256 {sha256_of(folder / MANIFEST)}")
    print(folder)


def require_bundled(file: ServeFile) -> None:
    """With DROVER_BUNDLE set, names in one error all that the config needs and the bundle lacks."""
    if active := active_bundle():
        own_engine = bool(variable("DROVER_LLAMA_SERVER"))
        damage = list(active.damage([*active.manifest.files, *active.manifest.links]))
        _refuse([*_missing_from_bundle(file, active, engines=not own_engine)], damage)


def _export(file: ServeFile, folder: Path) -> None:

    check_target(folder)
    engines, found, faults = {}, dict[ModelPart, ModelFiles](), list[DroverError]()
    with ExitStack() as stack:
        for name, config in file.models.items():
            gpu = config.gpus > 0
            try:
                engines["gpu" if gpu else "cpu"] = find_engine(gpu=gpu, report=say)
                model = fetch(config.model_copy(update={"staging": None}), say)
            except DroverError as error:
                faults.append(type(error)(f"{file.at(name, 'args', 'source')}: {error}"))
            else:
                stack.callback(model.release)
                found.update(model.found)
                for note in model.notes:
                    warn(f"{name}: {note}")
        if faults:
            raise type(faults[0])("\n".join(map(str, faults)))
        pack(folder, dict(sorted(engines.items())), found)


def _verify(file: ServeFile, bundle: Bundle) -> None:

    files, links = bundle.manifest.files, bundle.manifest.links
    damage = list(bundle.damage(links))
    for name, recorded in files.items():
        path = bundle.folder / name
        try:
            if faults := list(bundle.damage([name])):
                damage += faults
            elif sha256_of(path) != recorded.sha256:
                damage.append(f"{path} does not match its SHA-256")
        except OSError as error:
            damage.append(f"{path} cannot be read: {error.strerror}")
    # Extra files matter, since llama.cpp loads any back-end library that it finds beside it.
    strays = (name for name in contents(bundle.folder) if name not in files and name not in links)
    damage += [f"{bundle.folder / name} is not part of the bundle" for name in strays]
    _refuse(list(_missing_from_bundle(file, bundle, engines=True)), damage)


def _missing_from_bundle(file: ServeFile, bundle: Bundle, *, engines: bool) -> Iterator[str]:

    for name, config in file.models.items():
        missing = missing_parts(bundle, parts_of(config).all)
        kind = "gpu" if config.gpus else "cpu"
        if engines and kind not in bundle.manifest.engines:
            missing.append(f"an engine for {kind.upper()} replicas")
        if missing:
            yield f"{file.at(name, 'args', 'source')}: {bundle.lacks(missing)}"


def _refuse(gaps: list[str], damage: list[str]) -> None:
    if len(damage) > _MOST_FAULTS:
        # An engine has thousands of files, which must not crowd out the models.
        damage.sort(key=lambda line: ".gguf " not in line.lower())
        damage[_MOST_FAULTS:] = [f"and {len(damage) - _MOST_FAULTS} more"]
    if damage:
        damage.append("Copy the bundle again, with its links and modes (tar, cp -a or rsync -a).")
    if gaps or damage:
        raise BundleError("\n".join(gaps + damage))


def _warnings(file: ServeFile, bundle: Bundle) -> Iterator[str]:

    for name, config in file.models.items():
        for word in filter(None, (config.chat_template, *config.engine_args)):
            is_here = os.path.isfile(absolute(word))  # noqa: PTH113 - never raises
            if is_here or (word == config.chat_template and looks_like_path(word)):
                yield f"{file.at(name, 'args')}: {word} is not bundled; put it on every node"
    if server := bundle.manifest.engines.get("gpu"):
        home = "/".join(server.split("/")[:2]) + "/"
        names = [name for name in bundle.manifest.files if name.startswith(home)]
        if not any(map(GPU_BACK_END.search, names)):
            yield (
                "the engine for GPU replicas has no GPU library beside it; unless it is a static "
                "GPU build, export again with DROVER_LLAMA_SERVER naming a GPU build"
            )
