import logging
import os
import threading

from serve_app.engine.process.log import EngineLog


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
