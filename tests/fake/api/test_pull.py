"""Ollama's /api/pull and /api/delete, over an editor that only records."""

import ollama
import pytest

from serve_app.api.backend import PullProgress
from serve_app.errors import ModelError
from tests.support.local_api import model


class Editor:
    def __init__(self):
        self.calls = []

    async def add(self, source, alias):
        self.calls.append((source, alias))
        for done in (0, 50, 100):
            yield PullProgress("m.gguf", done, 100)
        if "broken" in source:
            raise ModelError("the file is damaged")

    async def remove(self, name):
        self.calls.append(name)


@pytest.fixture
def api(serve, tmp_path):
    keys = tmp_path / "keys.yaml"
    keys.write_text("keys: [{name: ann, key: ann}, {name: boss, key: boss, admin: true}]")
    return serve(
        model(aliases=["gpt", "org/here:Q8_0"]),
        api_keys_file=str(keys),
        key="boss",
        editor=Editor(),
    )


def test_an_admin_pulls_with_progress_and_deletes(api):
    steps = list(api.ollama.pull("hf.co/org/repo:Q4_K_M", stream=True))
    assert [step.completed for step in steps if step.digest] == [0, 50, 100]
    assert (steps[0].status, steps[-1].status) == ("pulling manifest", "success")
    assert api.ollama.pull("org/other:latest").status == api.ollama.pull("m:latest").status
    assert api.ollama.pull("hf.co/org/here:Q8_0") and api.ollama.show("hf.co/org/here:Q8_0")
    assert api.ollama.delete("gpt:latest").status == "success"
    first, second, removed = api.service.editor.calls
    assert (first, second[1], removed) == (("hf.co/org/repo:Q4_K_M",) * 2, "org/other", "m")
    assert ":latest" not in second[0]
    with pytest.raises(ollama.ResponseError, match="not found"):
        api.ollama.delete("none")
    with pytest.raises(ollama.ResponseError, match="damaged"):
        list(api.ollama.pull("org/broken", stream=True))


def test_no_one_else_may(api, serve):
    for client in (api.as_key("ann"), serve(editor=api.service.editor)):
        for action in (client.ollama.pull, client.ollama.delete):
            with pytest.raises(ollama.ResponseError, match="admin") as raised:
                action("m")
            assert raised.value.status_code == 403
    assert api.service.editor.calls == []


@pytest.mark.parametrize(
    "name",
    [
        *("/etc/m.gguf", "./m.gguf", "../a/b", "~/m.gguf", "m.gguf", "file:///m.gguf", "llama3"),
        *("http://127.0.0.1/m.gguf", "https://huggingface.co/a/b", "s3://b/m.gguf", "ollama:m"),
        *("hf.co/a/b/../../c", "a/b\nc"),
    ],
)
def test_only_the_hub_is_a_source(api, name):
    assert api.post("/api/pull", model=name).status_code == 400
    assert api.service.editor.calls == []


def test_a_folder_on_the_server_is_not_reached_by_a_name_like_a_repositorys(
    api, tmp_path, monkeypatch
):
    (tmp_path / "org/repo").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    api.post("/api/pull", model="org/repo", stream=False)
    assert all(source.startswith("hf.co/") for source, _ in api.service.editor.calls)
