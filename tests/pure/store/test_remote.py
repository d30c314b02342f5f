from serve_app.store.remote import identity
from serve_app.store.source import parse_source


def same(first, second):
    return identity(parse_source(f"https://host/{first}")) == identity(
        parse_source(f"https://host/{second}")
    )


def test_a_new_token_for_a_named_file_is_the_same_model():
    assert same("m.gguf?token=A", "m.gguf?token=B")


def test_a_token_that_alone_names_the_file_tells_models_apart():
    assert not same("download?token=A", "download?token=B")
