import re

import pytest

from serve_app.errors import ConfigError, ModelError
from serve_app.store.choice import QUANT_ORDER, choose, projector_for
from tests.support.store import ROOT

TAGS = ["Q4_K", "Q4_K_M", "Q4_0", "Q4_0_4_4", "IQ4_XS", "Q2_K", "Q2_K_L", "F16", "BF16", "TQ1_0"]


def pick(names, tag=None, role="model"):
    return choose(names, tag, role, "org/repo")


@pytest.mark.parametrize("tag", TAGS)
@pytest.mark.parametrize("form", ["m-{}.gguf", "m.{}.gguf", "m_{}_v2.gguf", "{}/m.gguf"])
def test_a_tag_matches_whole_and_in_any_case(tag, form):
    assert pick([form.format(t) for t in TAGS], tag.lower()) == form.format(tag)
    assert pick([form.format(t.lower()) for t in TAGS], tag) == form.format(tag.lower())


@pytest.mark.parametrize("tag", ["Q4_K", "Q4", "K_M", "F16", "Q8_0"])
def test_part_of_a_tag_matches_nothing_and_lists_the_choices(tag):
    with pytest.raises(ModelError, match=r"m-BF16\.gguf.*m-Q4_K_M\.gguf"):
        pick(["m-Q4_K_M.gguf", "m-BF16.gguf", "mmproj-F16.gguf"], tag)


@pytest.mark.parametrize("tag", ["Q4_K_XL", None])
def test_several_matches_list_the_choices(tag):
    names = ["m-Q4_K_XL.gguf", "m-UD-Q4_K_XL.gguf"]
    with pytest.raises(ConfigError, match=r"m-Q4_K_XL\.gguf.*m-UD-Q4_K_XL\.gguf"):
        pick(names, tag)
    assert pick(names, "ud-q4_k_xl") == names[1]


def test_no_tag_follows_the_documented_order():
    page = (ROOT / "docs/models.md").read_text()
    assert tuple(re.search(r"```text\n(Q4_K_M.*?)```", page, re.DOTALL)[1].split()) == QUANT_ORDER
    for start, quant in enumerate(QUANT_ORDER):
        assert pick([f"m-{q}.gguf" for q in QUANT_ORDER[start:]]) == f"m-{quant}.gguf"


def test_other_ggufs_are_not_taken_for_the_model():
    others = ["mmproj-Q4_K_M.gguf", "m.imatrix.gguf", "._m-Q4_K_M.gguf", "m-lora-Q4_K_M.gguf"]
    assert pick([*others, "m.gguf"]) == "m.gguf"
    assert pick([*others, "m.gguf"], role="adapter") == "m-lora-Q4_K_M.gguf"
    with pytest.raises(ModelError, match="no GGUF model"):
        pick(others[:3])


@pytest.mark.parametrize("kind", ["mtp", "eagle3", "dflash", "dspark"])
def test_a_draft_head_is_chosen_only_when_asked_for(kind):
    model, heads = "m-Q8_0.gguf", [f"{kind}-m-Q4_0.gguf", f"{kind}-m-Q8_0.gguf"]
    assert pick([model, *heads]) == pick([model, *heads], "Q8_0") == model
    with pytest.raises(ModelError, match="no file has the tag Q4_0"):
        pick([model, *heads], "Q4_0")
    assert pick([model, heads[0]], kind) == pick(heads) == heads[0]
    assert projector_for(model, [model, *heads, "mmproj.gguf"], one_model=False) == "mmproj.gguf"
    assert pick([model, f"m-{kind}-Q4_0.gguf"]) == f"m-{kind}-Q4_0.gguf"


def test_shards_are_one_choice_and_a_whole_file_is_preferred():
    split = ["Q8_0/m-00002-of-00002.gguf", "Q8_0/m-00001-of-00002.gguf"]
    assert pick(split) == pick(split[:1]) == split[1]
    assert pick([*split, "Q8_0/m.gguf"]) == "Q8_0/m.gguf"


@pytest.mark.parametrize(
    ("weights", "others", "expected"),
    [
        ("m-Q8_0.gguf", ["mmproj-F32.gguf", "mmproj-F16.gguf", "m-Q4_0.gguf"], "mmproj-F16.gguf"),
        ("Q8_0/m.gguf", ["mmproj-F16.gguf"], "mmproj-F16.gguf"),
        ("a/m.gguf", ["mmproj-F16.gguf", "a/mmproj-F32.gguf"], "a/mmproj-F32.gguf"),
        ("a/m.gguf", ["b/mmproj-F16.gguf"], None),
        ("cat-Q8_0.gguf", ["dog.gguf", "mmproj-dog.gguf", "mmproj-cat.gguf"], "mmproj-cat.gguf"),
        ("cat-Q8_0.gguf", ["dog.gguf", "mmproj-dog.gguf"], None),
        ("cat-Q8_0.gguf", ["dog.gguf", "mmproj-F16.gguf"], None),
        ("projector-7b.gguf", [], None),
    ],
)
def test_the_projector_in_a_folder(weights, others, expected):
    assert projector_for(weights, [weights, *others], one_model=False) == expected


def test_two_equal_projectors_need_a_decision():
    with pytest.raises(ConfigError, match="set `mmproj`"):
        projector_for("m.gguf", ["mmproj-a-F16.gguf", "mmproj-b-F16.gguf"], one_model=True)
