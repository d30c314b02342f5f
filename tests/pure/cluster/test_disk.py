"""What Ray leaves in the temporary folder is bounded."""

import os

from serve_app.cluster.ray_compat import sessions
from serve_app.cluster.ray_compat.disk import prune

MIB = 2**20


def logs(folder, count, size):
    (folder / "serve").mkdir()
    paths = [folder / "serve" / f"{n:03}.log" for n in range(count)]
    for n, path in enumerate(paths):
        path.write_bytes(bytes(size))
        os.utime(path, (n, n))
    return paths


def test_the_oldest_logs_go_unless_a_process_has_them_open(tmp_path):
    paths = logs(tmp_path, 9, MIB)
    prune(tmp_path, 9 * MIB)
    assert all(path.exists() for path in paths)
    with paths[0].open("a"):
        prune(tmp_path, 8 * MIB)
    assert [n for n, path in enumerate(paths) if path.exists()] == [0, 6, 7, 8]


def test_empty_logs_cannot_pile_up_either(tmp_path):
    paths = logs(tmp_path, 100, 0)
    prune(tmp_path, MIB)
    assert [path for path in paths if path.exists()] == paths[-8:]


def test_of_drovers_ended_clusters_only_the_last_three_stay(tmp_path):
    def start(day):
        (folder := tmp_path / f"session_2026-01-0{day}").mkdir()
        return sessions.claim(folder)

    (tmp_path / "session_2025-of-a-stock-ray").mkdir()
    with start(1):
        for day in range(2, 9):
            start(day).close()
    assert sorted(path.name[-2:] for path in tmp_path.iterdir()) == [
        "01",
        "05",
        "06",
        "07",
        "08",
        "ay",
    ]
