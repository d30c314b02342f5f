import logging
import os
import threading
import tracemalloc
from pathlib import Path

import pytest

from serve_app.engine.process.log import EngineLog
from serve_app.engine.process.log_option import take_log_file


def drained(text, **options):
    log = EngineLog("m", **options)
    log.serving = True
    source, sink = os.pipe()
    reader = threading.Thread(target=log.drain, args=(os.fdopen(source, "rb"),))
    reader.start()
    with os.fdopen(sink, "w") as pipe:
        pipe.write(text)
    reader.join()
    return log


def test_the_log_keeps_errors_and_leaves_out_what_users_sent(caplog):
    text = (
        '0.09.431.306 W srv operator(): got exception: {"message":"secret"}\n'
        "0.09.431.307 E srv send_error: Failed to parse input at pos 4: secret\n"
        "secret ::= (((\n"
        "0.09.431.308 D slot prompt token: secret\n"
        "ggml.c:12: GGML_ASSERT(n > 0) failed\n"
    )
    with caplog.at_level(logging.INFO, "drover.engine"):
        log = drained(text)
        assert "secret" not in caplog.text + log.tail()
        assert "Failed to parse input" in caplog.text
        assert "GGML_ASSERT(n > 0)" in caplog.text
        assert "prompt token: secret" in drained(text, verbose=True).tail()


def test_a_conversation_that_is_not_kept_is_counted_and_logged(caplog):
    text = (
        "0.01.000.000 W srv alloc:  - prompt state size 600.250 MiB exceeds cache size limit "
        "512.000 MiB, skipping\n"
        "0.01.000.001 W srv update:  - cache size limit reached, removing oldest entry\n"
    )
    assert drained(text).prompts_not_kept == 1
    assert "of 600 MiB" in caplog.text and "raise `prompt_cache`" in caplog.text


@pytest.mark.parametrize("piece", [b"x", b"x\n", b"E " + b"x" * 997 + b"\n"], ids=len)
def test_a_flood_or_an_endless_line_takes_little_memory_and_few_records(piece, caplog, monkeypatch):
    monkeypatch.setattr("serve_app.engine.process.log._LINES_PER_S", 0)
    log, (source, sink) = EngineLog("m", verbose=True), os.pipe()
    block = piece * (2**16 // len(piece))
    reader = threading.Thread(target=log.drain, args=(os.fdopen(source, "rb"),))
    tracemalloc.start()
    try:
        with caplog.at_level(logging.INFO, "drover.engine"):
            reader.start()
            with os.fdopen(sink, "wb") as pipe:
                pipe.writelines([block] * 256)
            reader.join()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**22 and 0 < len(log.tail()) < 2**14
    assert len(caplog.records) <= 300 and max(map(len, caplog.messages)) < 600


def test_no_line_ends_the_reading():
    log = drained("W prompt state size 1.2.3 MiB exceeds\nE last words\n")
    assert "last words" in log.tail()


@pytest.mark.parametrize(
    ("words", "env", "name"),
    [
        (["--log-file", "a", "-v", "--log-file", "b"], {"LLAMA_LOG_FILE": "c"}, "b"),
        (["-v"], {"LLAMA_ARG_LOG_FILE": "c"}, "c"),
    ],
)
def test_the_engine_never_writes_its_log_file_itself(words, env, name):
    assert take_log_file(["engine", *words], env) == (["engine", "-v"], {}, Path(name))


@pytest.mark.parametrize("name", ["/dev/null", "/dev/stdout", "/dev/fd/1"])
def test_a_log_file_that_is_no_plain_file_is_left_to_the_engine(name):
    command = ["engine", "--log-file", name]
    assert take_log_file(command, {}) == (command, {}, None)
