"""The files that hold an engine's or a background server's output have a limit."""

from serve_app.cli.log_writer import start_logged
from serve_app.config import log_file
from tests.support.engines import ask, chat, content, make_plan, running
from tests.support.small_disk import temp_disk

__all__ = ["temp_disk"]


async def test_the_log_file_in_engine_args_is_bounded(
    each_engine, chat_gguf, tmp_path, monkeypatch
):
    monkeypatch.setattr(log_file, "MOST_BYTES", 2**14)
    path, older = tmp_path / "engine.log", tmp_path / "engine.log.1"
    plan = make_plan(each_engine, chat_gguf, slots=1, engine_args=f"-v --log_file={path}")
    async with running(plan) as supervisor:
        assert content(await ask(supervisor, chat("Hello")))
    assert b"all slots are idle" in older.read_bytes() + path.read_bytes()
    assert max(path.stat().st_size, older.stat().st_size) <= 2**14
    assert set(tmp_path.glob("engine.log*")) == {path, older}


async def test_a_log_file_that_cannot_be_written_stops_nothing(
    engine, chat_gguf, temp_disk, caplog
):
    temp_disk.fill()
    for path in (temp_disk.path / "log", temp_disk.path / "absent/log"):
        plan = make_plan(engine, chat_gguf, slots=1, engine_args=f"-v --log-file {path}")
        async with running(plan) as supervisor:
            assert content(await ask(supervisor, chat("Hello")))
    assert f"cannot write the log file {path}" in caplog.text


def test_a_background_servers_output_is_bounded_and_ends_whole(tmp_path, temp_disk):
    def flood(log):
        code = "for _ in range(40): print('x' * 2**20, end='', flush=True)\nprint('error: last')"
        writer, process = start_logged(log, "timeit", "-n1", "-r1", code)
        assert (process.wait(60), writer.wait(60)) == (0, 0)

    flood(log := tmp_path / "server.log")
    assert "error: last" in log.read_text()
    sizes = [path.stat().st_size for path in tmp_path.glob("server.log*")]
    assert len(sizes) == 2 and max(sizes) <= log_file.MOST_BYTES
    temp_disk.fill()
    flood(temp_disk.path / "server.log")
