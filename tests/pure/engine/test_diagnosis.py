import os

from serve_app.engine.process.diagnosis import diagnose_file


def test_a_file_that_will_not_open_has_a_named_cause(tmp_path, monkeypatch):
    path = tmp_path / "m.gguf"
    assert "not on this node" in diagnose_file(path)
    assert "is relative" in diagnose_file(path.relative_to(tmp_path))
    path.write_text("version https://git-lfs")
    assert "LFS pointer" in diagnose_file(path)
    path.write_text("<html>")
    assert "not a GGUF" in diagnose_file(path)
    path.write_text("GGUF")
    os.truncate(path, 2**31)
    assert diagnose_file(path) is None
    with monkeypatch.context() as patch:
        patch.setattr("sys.maxsize", 2**31 - 1)
        assert "32-bit" in diagnose_file(path)

    def denied(*_):
        raise PermissionError

    with monkeypatch.context() as patch:
        patch.setattr(type(path), "open", denied)
        assert "no permission" in diagnose_file(path)
