import logging
from contextlib import closing

from serve_app.cli.logs import as_line
from serve_app.cluster.state import log_files
from serve_app.cluster.state.log_files import LogEntry, read_new


def write(handler, text, when):
    fields = {"name": "drover.engine", "levelname": "INFO", "msg": text, "created": when}
    handler.handle(logging.makeLogRecord(fields))


def test_following_misses_and_repeats_nothing_across_a_rotation(tmp_path, monkeypatch):
    monkeypatch.setattr(log_files, "_FILE_BYTES", 1000)
    offsets, seen = {}, []
    with (
        closing(log_files.handler(tmp_path, "r1", "a")) as one,
        closing(log_files.handler(tmp_path, "r2", "b")) as other,
    ):
        for n in range(200):
            write(other if n % 2 else one, f"line {n}", n)
            if n % 10 == 9:
                entries, offsets = read_new(tmp_path, offsets, "", 100)
                seen += [entry.text for entry in entries]
    assert seen == [f"line {n}" for n in range(200)]
    assert [e.text for e in read_new(tmp_path, {}, "a", 2)[0]] == ["line 196", "line 198"]
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.jsonl*")) <= 4000


def test_no_text_can_pass_for_a_line_of_its_own():
    engine = as_line(LogEntry(0, "ERROR", "engine", "m", "one\ntwo \x1b[2J"))
    assert engine.split("\n")[1].startswith("  two") and "\x1b" not in engine
    record = '{"key": "a b\\nc", "status": 200, "duration_s": 0.5, "code": ""}'
    request = as_line(LogEntry(0, "INFO", "requests", "m", record))
    assert request.endswith(' m requests: key="a b\\nc" status=200 duration_s=0.500')
