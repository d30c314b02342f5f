import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serve_app.config.paths import redacted
from serve_app.errors import ConfigError
from serve_app.store.remote import identity
from serve_app.store.source import HubSource, LocalSource, RemoteSource, parse_source

HUB = "https://huggingface.co/org/repo"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" org/repo\n", HubSource("org/repo")),
        ("org/repo:q4_k_m", HubSource("org/repo", tag="q4_k_m")),
        ("org/repo:latest", HubSource("org/repo")),
        ("org/repo:m.gguf", HubSource("org/repo", "m.gguf")),
        ("org/repo/sub/m.gguf", HubSource("org/repo", "sub/m.gguf")),
        ("org/repo/sub:Q8_0", HubSource("org/repo", "sub", "Q8_0")),
        ("hf.co/org/repo:Q8_0", HubSource("org/repo", tag="Q8_0")),
        ("hf://org/repo/m.gguf", HubSource("org/repo", "m.gguf")),
        (f"{HUB}/", HubSource("org/repo")),
        (f"{HUB}?show_file_info=a%2Fm.gguf", HubSource("org/repo", "a/m.gguf")),
        (f"{HUB}/tree/v2/sub", HubSource("org/repo", "sub", revision="v2")),
        (f"{HUB}/blob/main/my%20m.gguf", HubSource("org/repo", "my m.gguf", revision="main")),
        (f"{HUB}/resolve/v1/m.gguf?download=true", HubSource("org/repo", "m.gguf", revision="v1")),
        (f"{HUB}/blob/refs%2Fpr%2F7/m.gguf", HubSource("org/repo", "m.gguf", None, "refs/pr/7")),
        (f"{HUB}/blob/refs/pr/7/m.gguf", HubSource("org/repo", "m.gguf", None, "refs/pr/7")),
        ("/mnt/my models/m.gguf", LocalSource("/mnt/my models/m.gguf")),
        ("/mnt/a:b.gguf", LocalSource("/mnt/a:b.gguf")),
        ("~/models:Q8_0", LocalSource("~/models", "Q8_0")),
        ("./org/repo", LocalSource("./org/repo")),
        ("models/m.GGUF", LocalSource("models/m.GGUF")),
        ("file:///mnt/my%20m.gguf", LocalSource("/mnt/my m.gguf")),
        ("s3://bucket/dir/:Q8_0", RemoteSource("s3://bucket/dir", "Q8_0")),
        ("gcs://bucket/m.gguf", RemoteSource("gs://bucket/m.gguf")),
        ("https://h.test:8443/m.gguf?a=b:c#x", RemoteSource("https://h.test:8443/m.gguf?a=b:c")),
    ],
)
def test_forms(text, expected):
    assert parse_source(text) == expected


@pytest.mark.parametrize(
    ("text", "revision", "message"),
    [
        ("llama3:8b", None, "org/repo"),
        ("org/my repo", None, "not a model source"),
        ("org/repo/../x.gguf", None, "not a model source"),
        ("org/repo\nx", None, "one line"),
        ("org/repo/m.gguf:Q8_0", None, "names one file"),
        ("org/repo/model.safetensors", None, "write org/repo"),
        ("ftp://h.test/m.gguf", None, "cannot fetch"),
        ("https://h.test/", None, "names no file"),
        ("https://huggingface.co/datasets/a/b", None, "not a model repository"),
        ("/m.gguf", "v1", "only to Hub"),
        ("org/repo", "../../x", "not a branch"),
        (f"{HUB}/blob/v1/m.gguf", "v2", "keep one"),
    ],
)
def test_what_can_never_work(text, revision, message):
    with pytest.raises(ConfigError, match=message):
        parse_source(text, revision)


def test_revision_overrides_the_main_of_a_pasted_url():
    assert parse_source(f"{HUB}/blob/main/m.gguf", "v2").revision == "v2"


@pytest.mark.parametrize(
    "text",
    [
        "https://me:SECRET@h.test/m.gguf",
        "https://SECRET@h.test/m.gguf",
        "https://me:a/SECRET?b@h.test/m.gguf",
        "https://h.test/m.gguf?X-Amz-Signature=SECRET",
        "https://h.test:8443/m.gguf?user=a@SECRET",
        "https://me:SECRET@huggingface.co/org/repo?token=SECRET",
        "https://h.test/m.gguf:Q8_0?sig=SECRET",
        "s3://key:SEC/SECRET@bucket/m.gguf",
        "ftp://me:SECRET@h.test/m.gguf",
    ],
)
def test_credentials_are_never_shown(text):
    try:
        source = parse_source(text)
        said = f"{source} {source!r}"
    except ConfigError as error:
        said = str(error)
    assert "SECRET" not in said + redacted(text)


def test_a_new_signature_is_the_same_file_and_a_new_query_is_not():
    def of(query):
        return identity(parse_source(f"https://h.test/get?{query}"))

    assert of("id=1&X-Amz-Signature=a&Expires=1") == of("Expires=2&id=1&X-Amz-Signature=b")
    assert of("id=1") != of("id=2")
    assert identity(parse_source("s3://b/m#1.gguf")) != identity(parse_source("s3://b/m#2.gguf"))


PIECES = [
    "https://",
    "s3://",
    "hf://",
    "hf.co/",
    "org",
    "/",
    ":",
    "@",
    "[",
    "..",
    ".gguf",
    "?",
    "%",
]


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=9).map("".join))
def test_any_text_parses_or_is_refused_and_never_leaves_the_repository(text):
    try:
        source = parse_source(text)
    except ConfigError:
        return
    if isinstance(source, HubSource):
        assert ".." not in f"{source.repo}/{source.path}".split("/")
