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
