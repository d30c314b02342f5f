"""Which files to load, decided from their names alone."""

import posixpath
import re
from collections.abc import Iterable, Sequence
from typing import Literal

from serve_app.errors import ConfigError, ModelError
from serve_app.store.source import is_gguf

Role = Literal["model", "projector", "adapter"]
ABSENT = "model_file_absent"
"""The code of an error that says a file or revision is not there, as opposed to out of reach."""

# Q4_K_M, its 4-bit neighbours, then upwards to 8 bits, then 3 bits, unquantised, and the rest.
QUANT_ORDER = (
    *("Q4_K_M", "Q4_K", "Q4_K_XL", "Q4_K_L", "Q4_K_S", "IQ4_NL", "IQ4_XS", "Q4_0", "Q4_1"),
    *("MXFP4", "MXFP4_MOE", "Q5_K_M", "Q5_K", "Q5_K_S", "Q5_K_XL", "Q5_K_L", "Q5_0", "Q5_1"),
    *("Q6_K", "Q6_K_L", "Q6_K_XL", "Q8_0", "Q8_K_XL"),
    *("Q3_K_XL", "Q3_K_L", "Q3_K_M", "Q3_K", "IQ3_M", "IQ3_S", "Q3_K_S", "IQ3_XS", "IQ3_XXS"),
    *("F16", "BF16", "F32"),
    *("Q2_K_XL", "Q2_K_L", "Q2_K", "IQ2_M", "Q2_K_S", "IQ2_S", "IQ2_XS", "IQ2_XXS"),
    *("IQ1_M", "IQ1_S"),
)
# Projectors and adapters are small, and suffer most from quantisation.
PRECISE_ORDER = ("F16", "BF16", "F32", "Q8_0", *QUANT_ORDER)

_QUANT = re.compile(
    r"(?<![a-z0-9])(?:[it]?q\d(?:_(?:\d|[kmp]|nl|x*[sl]))*|bf16|fp?16|fp?32|mxfp4(?:_moe)?|nvfp4)"
    r"(?![a-z0-9])",
    re.IGNORECASE,
)
_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(\.gguf)$", re.IGNORECASE)
_ADAPTER = re.compile(r"(?<![a-z])(lora|adapter)(?![a-z])", re.IGNORECASE)
# Heads for speculative decoding are published beside their model, under its name and quant tags.
_DRAFT_HEAD = re.compile(r"(mtp|eagle3|dflash|dspark)(-|$)", re.IGNORECASE)


def quant_of(name: str) -> str | None:
    """The last quant tag in a path, so that a file's own name beats its folder's."""
    found = _QUANT.findall(name)
    return found[-1].upper().replace("FP16", "F16").replace("FP32", "F32") if found else None


def shards(name: str) -> list[str]:
    """Every shard of the split model that this file is part of, or the file alone."""
    if not (match := _SHARD.search(name)) or not int(match[2]):
        return [name]
    stem, count, suffix = name[: match.start()], match[2], match[3]
    return [f"{stem}-{n:05}-of-{count}{suffix}" for n in range(1, int(count) + 1)]


def candidates(names: Iterable[str], role: Role) -> list[str]:
    """One name for each model that could play the role: the file, or its first shard."""
    files = {_SHARD.sub(r"-00001-of-\2\3", name) for name in names if _may_load(name)}
    found = sorted(name for name in files if _is_projector(name) == (role == "projector"))
    # Some publishers offer the same weights both whole and split.
    found = [n for n in found if not (_SHARD.search(n) and _SHARD.sub(r"\3", n) in files)]
    likely = [n for n in found if bool(_ADAPTER.search(_base(n))) == (role == "adapter")]
    return likely or found


def choose(names: Iterable[str], tag: str | None, role: Role, where: object) -> str:
    """The file for a tag or, with none, the best by the documented order."""
    offered = candidates(names, role)
    if not offered:
        raise ModelError(f"{where} holds no GGUF {role}", code=ABSENT)
    meant = offered if tag and _DRAFT_HEAD.match(tag) else _without_heads(offered)
    matches = [name for name in meant if _has_tag(name, tag)] if tag else _best(meant, role)
    if not matches:
        raise ModelError(f"{where}: no file has the tag {tag}. {_choices(offered)}", code=ABSENT)
    if len(matches) > 1:
        raise ConfigError(f"{where} fits several files; name one. {_choices(matches)}")
    return matches[0]


def projector_for(weights: str, names: Sequence[str], *, one_model: bool) -> str | None:
    """The projector beside the weights, or in the nearest folder above them.

    `one_model` is true for a repository. A folder may hold many models, so there the projector's
    name must match the weights'.
    """
    others = set(names) - set(shards(weights))
    found = [n for n in candidates(others, "projector") if weights.startswith(_folder(n))]
    nearest = max(map(_folder, found), key=len, default="")
    found = [name for name in found if _folder(name) == nearest]
    stem = _stem(weights)
    named = [n for n in found if _stem(n) == stem] or [
        n for n in found if _stem(n) and stem.startswith(_stem(n))
    ]
    alone = one_model or set(map(_stem, _without_heads(candidates(names, "model")))) <= {stem}
    best = _best(named or (found if alone else []), "projector")
    if len(best) > 1:
        raise ConfigError(
            f"several projectors lie beside {weights}; set `mmproj` to one of them, or to false. "
            f"{_choices(best)}"
        )
    return best[0] if best else None


def other_quants_of(weights: str, names: Iterable[str]) -> list[tuple[str, str]]:
    """The tag and the file of each other quantisation of the same model."""

    def model(name: str) -> str:
        return "".join(map(_stem, name.split("/")))

    same = [name for name in candidates(names, "model") if model(name) == model(weights)]
    return [(tag, name) for name in same if (tag := quant_of(name)) and tag != quant_of(weights)]


def _without_heads(names: list[str]) -> list[str]:
    return [name for name in names if not _DRAFT_HEAD.match(_base(name))] or names


def _best(names: list[str], role: Role) -> list[str]:
    order = QUANT_ORDER if role == "model" else PRECISE_ORDER
    ranks = {n: order.index(q) if (q := quant_of(n)) in order else len(order) for n in names}
    best = min(ranks.values(), default=0)
    return [name for name in names if ranks[name] == best]


def _has_tag(name: str, tag: str) -> bool:
    if _QUANT.fullmatch(tag):
        return quant_of(name) == quant_of(tag)
    inside = {i for m in _QUANT.finditer(name) for i in range(m.start() + 1, m.end())}
    word = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?![a-z0-9])", re.IGNORECASE)
    return any(inside.isdisjoint(match.span()) for match in word.finditer(name))


def _choices(names: list[str]) -> str:
    lines = [f"{name} ({quant})" if (quant := quant_of(name)) else name for name in names[:40]]
    return f"The choices are: {', '.join(lines)}{', ...' if len(names) > 40 else ''}"


def _may_load(name: str) -> bool:
    base = _base(name)
    # macOS leaves ._ files on shared mounts, and an importance matrix is a GGUF file too.
    matrix = "imatrix" in base and quant_of(base) is None
    return is_gguf(base) and not base.startswith(".") and not matrix


def _is_projector(name: str) -> bool:
    return "mmproj" in _base(name) or "projector" in _base(name)


def _stem(name: str) -> str:
    """A model's name without its quant, shard number and filler words."""
    words = re.split(r"[^a-z0-9]+", _QUANT.sub("", _SHARD.sub("", _base(name))))
    filler = {"gguf", "ggml", "mmproj", "projector", "model", "ud"}
    return "".join(word for word in words if word not in filler)


def _base(name: str) -> str:
    return posixpath.basename(name).lower()


def _folder(name: str) -> str:
    return name[: name.rfind("/") + 1]
