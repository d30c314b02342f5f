"""`drover serve --address` and `drover pull --stage` on a cluster that others use."""

import subprocess

from tests.support.api_clients import TEXT
from tests.support.cluster import BIN, alive, ingress_app, midstream, model_app
from tests.support.waiting import until


def test_it_reuses_the_ingress_and_removes_only_its_own_apps(shared):
    before = shared.engines("smollm2")
    file = shared.write("guest.yaml", [ingress_app(), model_app("guest", on="large")])
    command = [BIN / "drover", "serve", file, "--address", shared.address]
    with subprocess.Popen(command, env=shared.env, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            assert shared.url in next(line for line in launcher.stdout if "serving" in line)
            (pid,) = shared.engines("guest").values()
            with midstream(shared, "guest", 200):
                launcher.terminate()
            assert launcher.wait(60) == 0
        finally:
            launcher.kill()
    assert not alive(pid)
    assert shared.details()["applications"].keys() == shared.apps.keys()
    assert shared.engines("smollm2") == before
    assert shared.clients("smollm2").post(TEXT, prompt="a", max_tokens=1).status_code == 200


def test_a_name_in_use_is_refused(shared):
    file = shared.write("clash.yaml", [ingress_app(), model_app("other", aliases=["team/chat"])])
    done = shared.run("drover", "serve", file, "--address", shared.address, check=False)
    assert done.returncode == 2
    assert "'team/chat' is in use on this cluster, by the application smollm2" in done.stderr
    assert shared.details()["applications"].keys() == shared.apps.keys()


def test_a_model_that_cannot_start_ends_the_launcher_with_the_reason(shared, fake_env):
    broken = model_app("broken", env=fake_env, engine_args="--fake-log 'bad luck' --fake-exit 7")
    file = shared.write("broken.yaml", [broken])
    done = shared.run("drover", "serve", file, "--address", shared.address, check=False)
    assert done.returncode == 1
    assert f"{file}:" in done.stderr and "code 7" in done.stderr and "bad luck" in done.stderr
    assert "Traceback" not in done.stderr
    until(lambda: "broken" not in shared.listed())


def test_pull_stages_on_every_node(shared, tmp_path):
    file = shared.write("staged.yaml", [model_app("staged", staging=str(tmp_path))])
    done = shared.run(
        "drover", "pull", file, "--no-refresh", "--stage", "--address", shared.address
    )
    staged = [line for line in done.stderr.splitlines() if line.startswith("staged on node")]
    assert len(staged) == 2 and all(str(tmp_path) in line for line in staged)
    assert len(list(tmp_path.rglob("*.gguf"))) == 1
