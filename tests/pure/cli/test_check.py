"""Configs as people write and save them, through the real command."""

import pickle
import re
import socket
import sys
import textwrap
from importlib.metadata import version

import pytest

from serve_app.cli.main import main
from serve_app.config.file import load
from serve_app.errors import TooManyRequests
from tests.support.cluster import ROOT

CLEAN = re.sub(
    "context: auto.*", "context: 4096\n      slots: 4", (ROOT / "configs/default.yaml").read_text()
)
SERVICE = "kind: RayService\nspec:\n  serveConfigV2: |\n" + textwrap.indent(CLEAN, "    ")


@pytest.fixture
def drover(tmp_path, monkeypatch, capsys):
    """Runs a command on a config's text. Returns its exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(text, *words):
        (tmp_path / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        monkeypatch.setattr(sys, "argv", ["drover", *(words or ("check", "c.yaml"))])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, "".join(capsys.readouterr())

    return run


def changed(old, new):
    assert old in CLEAN
    return CLEAN.replace(old, new)


def added(line):
    return f"{CLEAN}      {line}\n"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        *map(CLEAN.encode, ("utf-16", "utf-16-le", "utf-16-be")),
        *map(CLEAN.encode, ("utf-32", "utf-32-le", "utf-32-be")),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        f"---\n{CLEAN}\n\n".encode(),
        changed("4096", '"4096"').encode(),
        f"kind: Secret\n---\n{SERVICE}---\n".encode(),
        changed("4096", "4_096").encode(),
        f"{CLEAN}  - {{name: own, import_path: 'own:app', args: {{mode: 0644}}}}".encode(),
        changed("4096", "4k").encode(),
        changed("[gpt-4o-mini]", "gpt-4o-mini").encode(),
    ],
    ids=range(16),
)
def test_every_way_of_saving_reads_the_same(saved, tmp_path):
    (tmp_path / "c.yaml").write_bytes(saved)
    (tmp_path / "clean.yaml").write_text(CLEAN)
    assert load(tmp_path / "c.yaml").models == load(tmp_path / "clean.yaml").models


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            changed("slots:", "slot:"),
            "c.yaml:15: smollm2: slot: unknown key; did you mean 'slots'?",
        ),
        (changed("      cpus", "\tcpus"), "c.yaml:16: YAML does not allow a tab"),
        (added("slots: 8"), "c.yaml:18: slots is already set on line 15"),
        (changed("cpus: 1", "cpus: yes"), "c.yaml:16: smollm2: cpus: expected a number"),
        (added("gpus: 1.5"), "c.yaml:18: smollm2: gpus: Ray grants a fraction of one GPU"),
        (changed("max_replicas", "max_replica"), "c.yaml:17: smollm2: autoscaling.max_replica"),
        (added("engine_args: --port 9"), "c.yaml:18: smollm2: engine_args"),
        (added("engine_args: [--tools, all]"), "--tools"),
        (added('engine_args: "--seed \'1"'), "engine_args: No closing quotation"),
        (added("kv_store: {dri: /x}"), "kv_store.dri: unknown key; did you mean 'dir'?"),
        (changed("name: smollm2", "name: org/model"), "put such a name under `aliases`"),
        (changed("name: smollm2", "name: ingress"), "another application has this name"),
        (changed("    route_prefix: null\n", ""), "route_prefix: set this to null"),
        (changed("build_model", "build_modle"), "did you mean 'serve_app:build_model'?"),
        *(
            (changed("serve_app:build_model", typed), "did you mean 'serve_app:build_model'?")
            for typed in ("“serve_app:build_model”", "serve-app:build_model", "drover:build_model")
        ),
        (changed("      cpus", "    cpus").replace("      autos", "    autos"), "under `args`"),
        (changed("args: {}", "args: {default_model: x}"), "no model is called 'x'"),
        (changed("http_options", "http_option"), "c.yaml:2: http_option: unknown key; did you"),
        (changed("8000", "80000"), "c.yaml:2: http_options.port: a port is a number from 1"),
        (changed("8000", "eighty"), "c.yaml:2: http_options.port"),
        (f"{CLEAN}    deployments: [{{name: replica}}]\n", "is called Replica"),
        ("", "needs a list under `applications`"),
        ("applications: [3]", "application 1: application: expected keys"),
        (f"{CLEAN}\n---\n", "c.yaml:19: `---` starts a second document"),
        (f"{SERVICE}---\n{SERVICE}", "c.yaml:22: this is a second RayService"),
        ("a: b\n---\n" + SERVICE.replace("V2", ""), "c.yaml:3: this RayService needs its Serve"),
        (SERVICE.replace("V2: |", "V2: >"), "c.yaml:1: this RayService needs its Serve config as"),
        (SERVICE.replace("V2: |", "V2:"), "c.yaml:1: this RayService needs its Serve config as"),
        (changed("slots: 4", "slots: !!bool x"), "c.yaml:15: this is not a valid bool"),
        (added("revision: 2024-13-45"), "c.yaml:18: this is not a valid timestamp; put the"),
        (changed("slots: 4", "slots:\xa04"), "c.yaml:15: YAML does not take a no-break space"),
        (changed("port: 8000", "port:\xa08000"), "c.yaml:2: YAML does not take a no-break"),
        (changed("      cpus", "\xa0\xa0cpus"), "c.yaml:16: YAML does not take a no-break"),
        (added("\xa0gpus: 1"), "c.yaml:18: YAML does not take a no-break space"),
        (added("chat_template: {{ x }}"), "if the value is text, put it in quotes"),
        (changed("args: {}", "args:\n      cors_origins: *"), "is text, put it in quotes"),
        (added("# \x1b"), "c.yaml:18: remove the control character U+001B"),
        (added("revision: 0123456"), "c.yaml:18: smollm2: revision: YAML reads this as a number"),
        (changed("4096", "04000"), "c.yaml:14: smollm2: context: YAML reads this as a number in"),
        (changed("gpt-4o-mini", "a, 1:30"), "aliases.1: YAML reads this as a number in another"),
        (changed("gpt-4o-mini", "1_0"), "aliases.0: YAML reads this as a number, and changes it"),
        ("x-a: &a {revision: 0b11}\n" + added("<<: *a"), "revision: YAML reads this as a number"),
        (added("mmproj: true"), "c.yaml:18: smollm2: mmproj: name a projector, or remove this"),
        (added("mmproj: [a]"), "c.yaml:18: smollm2: mmproj: should be a valid string\n"),
        (added("mmproj: none"), "c.yaml:18: smollm2: mmproj: 'none' is not a model source"),
        (added("draft: bad"), "c.yaml:18: smollm2: draft: 'bad' is not a model source"),
        (added("revision: a b"), "c.yaml:18: smollm2: revision: 'a b' is not a branch"),
        (added("revision: 2024-08-26"), "revision: YAML does not read this as text; put the"),
        (changed("[gpt-4o-mini]", "3.5"), "aliases.0: YAML does not read this as text; put the"),
        (changed("gpt-4o-mini", "no"), "aliases.0: YAML does not read this as text; put the"),
        (changed("127.0.0.1", "'127.0.0.1:8000'"), "c.yaml:2: http_options.host: write only an"),
        (changed("127.0.0.1", "'http://localhost'"), "c.yaml:2: http_options.host: write only"),
        (changed("[gpt-4o-mini]", "a, b"), "c.yaml:13: smollm2: aliases: write several as a list"),
        (changed("gpt-4o-mini", "“a”"), "aliases.0: remove the invisible character or curly"),
        (changed("name: smollm2", "name: smollm2\xa0"), "name: remove the invisible character"),
        (added("engine_args: --top-k 4 –-top-p 1"), "engine_args: an argument starts with a long"),
        ("a: [", "c.yaml:1:"),
        ("# é\n".encode("latin-1"), "c.yaml:1: this is not UTF-8"),
    ],
    ids=lambda value: "" if len(value) > 80 else None,
)
def test_a_fault_is_named_with_its_line(drover, text, message):
    status, printed = drover(text)
    assert status == 2 and message in printed


@pytest.mark.parametrize(("module", "warned"), [("server_app", True), ("my_models", False)])
def test_a_builder_in_another_module_is_the_users_own(drover, module, warned):
    text = changed("serve_app:build_model", f"{module}:build_model")
    status, printed = drover(text)
    assert (status, "did you mean 'serve_app:build_model'?" in printed) == (0, warned)
    assert drover(text, "pull", "c.yaml") == (
        2,
        "error: c.yaml has no models, so there is nothing to pull\n",
    )


@pytest.mark.parametrize("host", ["localhost", "::", "::ffff:127.0.0.1", "fe80::1%eth0"])
def test_a_host_is_a_name_or_any_address(drover, host):
    assert drover(changed("127.0.0.1", f"'{host}'"))[0] == 0


def test_a_misplaced_secret_is_not_repeated(drover):
    status, printed = drover(changed("args: {}", "args: {api_keys: hunter2}"))
    assert status == 2 and "DROVER_API_KEYS" in printed and "hunter2" not in printed


def test_an_override_warns_of_what_it_discards(drover):
    override = "    deployments: [{name: Replica, autoscaling_config: {max_replicas: 3}}]\n"
    status, printed = drover(CLEAN + override)
    assert status == 0 and "c.yaml:18: smollm2: this `autoscaling_config` replaces" in printed


def test_more_ingress_replicas_by_override_warn_that_they_share_the_head(drover):
    more = "args: {}\n    deployments: [{name: Ingress, num_replicas: 2}]"
    status, printed = drover(changed("args: {}", more))
    assert status == 0 and "all of these need the head node" in printed


def test_a_missing_file_and_bad_usage_are_status_2(drover):
    assert drover("", "check", "nope.yaml") == (
        2,
        "error: cannot read nope.yaml: No such file or directory\n",
    )
    assert drover(CLEAN, "serve", "c.yaml", "--model", "a/b")[0] == 2


def test_serve_refuses_an_open_port_without_keys(drover):
    status, printed = drover(CLEAN, "serve", "c.yaml", "--host", "0.0.0.0")
    assert status == 2 and "DROVER_API_KEYS" in printed


def test_serve_names_a_port_in_use_and_a_missing_model_before_starting_ray(drover):
    missing = changed("HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0", "/no/such.gguf")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        status, printed = drover(missing, "serve", "c.yaml", "--port", port)
        assert status == 1 and f"cannot listen on 127.0.0.1:{port}" in printed
    status, printed = drover(missing, "serve", "c.yaml", "--port", port)
    assert status == 1 and "c.yaml:12: smollm2: source:" in printed and "/no/such.gguf" in printed


def test_doctor_does_not_take_a_file_for_a_folder(drover, monkeypatch, tmp_path):
    monkeypatch.setenv("DROVER_HOME", "c.yaml")
    monkeypatch.setenv("DROVER_LLAMA_SERVER", "/no/engine")
    assert f"(unusable: {tmp_path}/c.yaml is a file;" in drover("", "doctor")[1]


def test_help_cuts_no_summary_and_the_version_is_printed(drover, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    for words in (["-h"], ["store", "-h"], ["keys", "-h"]):
        status, printed = drover("", *words)
        assert status == 0 and "..." not in printed.split("Commands:")[1]
    assert drover("", "--version") == (0, f"drover {version('drover')}\n")


def test_errors_keep_their_fields_between_processes():
    error = pickle.loads(pickle.dumps(TooManyRequests("full", code="queue_full", retry_after_s=2)))
    assert (str(error), error.status, error.code, error.retry_after_s) == (
        "full",
        429,
        "queue_full",
        2,
    )


def test_a_rayservice_is_read_with_its_own_line_numbers(drover):
    text = (ROOT / "configs/kuberay.yaml").read_text()
    assert drover(text)[0] == 0
    line = text[: text.index(" source:")].count("\n") + 1
    status, printed = drover(text.replace(" source:", " sourse:", 1))
    assert status == 2 and f"c.yaml:{line}: " in printed and "did you mean 'source'" in printed


def test_every_ingress_that_would_not_start_is_named(drover):
    ingresses = "".join(
        f"- {{name: {name}, route_prefix: /{name}, import_path: 'serve_app:build_ingress', "
        f"args: {{api_keys_file: {name}.yaml}}}}\n"
        for name in ("one", "two")
    )
    status, said = drover(f"applications:\n{ingresses}")
    assert status == 0 and "cannot read" in said and "one.yaml" in said and "two.yaml" in said
