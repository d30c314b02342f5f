"""A model's files as the engine would size them, before any weights are downloaded."""

import re
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from serve_app.config.bundle import active_bundle
from serve_app.config.model import ModelConfig, Task
from serve_app.config.temp_folder import temporary_folder
from serve_app.errors import DroverError, ModelError
from serve_app.store import choice, disk
from serve_app.store.conversion import is_convertible, kind_of
from serve_app.store.convert import preflight
from serve_app.store.hub import weights_in
from serve_app.store.hub_cache import RepoCache
from serve_app.store.local import local_path
from serve_app.store.prepare import PreparedModel, gather
from serve_app.store.request import FetchRequest, offline_switch, silent
from serve_app.store.source import HubSource, LocalSource, parse_source

_USUAL_QUANTS = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q3_K_M", "Q2_K")
_LONGEST_CONFIG = 2**22


def preview(
    config: ModelConfig, folder: Path, report: Callable[[str], None] = silent
) -> PreparedModel:
    """Like `prepare`, but each file that is not here becomes a header-only one under `folder`.

    Those can be sized, but not served. Nothing is downloaded into a cache, converted or staged.
    """
    with disk.writing(folder, "TMPDIR"):
        folder.mkdir(parents=True, exist_ok=True)
        own = Path(tempfile.mkdtemp(dir=folder))
        try:
            return gather(config, FetchRequest(report=report, preview_folder=own))
        except DroverError as error:
            # A temporary folder's path would mean nothing to the user.
            error.message = re.sub(rf"{re.escape(str(own))}/\w+/", "", error.message)
            error.args = (error.message,)
            raise


def preview_folder() -> AbstractContextManager[Path]:
    return temporary_folder("drover-plan-", "a model's header", ModelError)


def task_of(config: ModelConfig) -> Task:
    with preview_folder() as folder:
        model = preview(config, folder)
        model.release()
        return config.task or model.header.task


def other_quants(config: ModelConfig) -> list[tuple[str, int]]:
    """The source's other quantisations with the bytes of their weights, largest first.

    The sizes of conversions are estimates. Empty if the choices cannot be known.
    """
    sizes: dict[str, int] = {}
    try:
        source = parse_source(config.source, config.revision)
        if active_bundle():
            return []
        if isinstance(source, LocalSource):
            sizes = _in_folder(source)
        elif isinstance(source, HubSource) and not offline_switch():
            sizes = _on_hub(source)
    except (DroverError, OSError):
        return []
    return sorted(sizes.items(), key=lambda item: -item[1])


def _in_folder(source: LocalSource) -> dict[str, int]:
    path, tag = local_path(source)
    if path.is_dir():
        folder, names = path, disk.files_under(path)
        if is_convertible(names):
            return _conversions(folder, tag)
        weights = choice.choose(names, tag, "model", source)
    else:
        folder, weights = path.parent, path.name
        names = [file.name for file in disk.children(folder)]
    sizes = {name: (folder / name).stat().st_size for name in names if (folder / name).exists()}
    return _files(weights, sizes)


def _on_hub(source: HubSource) -> dict[str, int]:
    from serve_app.store.hub_client import HubClient

    client = HubClient(source.repo, RepoCache(source.repo), FetchRequest())
    commit, sizes = client.resolve(source.revision or "main", sizes=True)
    if source.path or not is_convertible(list(sizes)):
        return _files(weights_in(source, list(sizes), "model"), sizes)
    with preview_folder() as folder:
        settings = client.read(commit, "config.json", 0, _LONGEST_CONFIG)
        (folder / "config.json").write_bytes(settings)
        return _conversions(folder, source.tag)


def _files(weights: str, sizes: dict[str, int]) -> dict[str, int]:
    found = {}
    for tag, name in choice.other_quants_of(weights, sizes):
        if all(shards := [sizes.get(shard, 0) for shard in choice.shards(name)]):
            found[tag] = sum(shards)
    return found


def _conversions(checkpoint: Path, tag: str | None) -> dict[str, int]:
    from serve_app.store.convert.tensor_types import data_size, full_name

    tensors, current = preflight.main_tensors(checkpoint), full_name(kind_of(tag))
    return {kind: data_size(tensors, kind) for kind in _USUAL_QUANTS if kind != current}
