import json
import tracemalloc

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from serve_app.batch import entries
from serve_app.batch.entries import open_input
from serve_app.batch.items import parse_item
from serve_app.errors import ConfigError

ROWS = [
    {"custom_id": "a", "messages": [{"role": "user", "content": 'é 😀 \u2028 "]}, \\'}]},
    {"prompt": "two\nlines", "stop": ["[", "{"]},
    {"input": {"prompt": "three"}},
]
EACH = [json.dumps(row, ensure_ascii=False) for row in ROWS]
CLEAN = "".join(f"{line}\n" for line in EACH)
INDENTED = json.dumps(ROWS, indent=2, ensure_ascii=False)


@pytest.fixture
def read(tmp_path):
    def read(data):
        path = tmp_path / "in"
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        with open_input(path) as source:
            found = list(source)
            assert list(source) == found
        return found

    return read


def items(found):
    parsed = (parse_item(entry, number, "m") for number, entry in enumerate(found, 1))
    return [(item.custom_id, item.key, item.request) for item in parsed]


SAVED = {
    "bom": CLEAN.encode("utf-8-sig"),
    "big-endian utf-32": f"\ufeff{CLEAN}".encode("utf-32-be"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank lines": "\n \n" + CLEAN.replace("\n", " \t\n\n"),
    "no last newline": CLEAN.rstrip(),
    "ctrl-z": CLEAN + "\x1a",
    "joined files": "".join(f"\ufeff{line}\n" for line in EACH),
    "commas": CLEAN.replace("\n", ",\n"),
    "escaped": "\n".join(map(json.dumps, ROWS)),
    "array": json.dumps(ROWS),
    "indented array": INDENTED,
    "array of lines": "[" + ",\n".join(EACH) + "]\n",
    "array, last comma": "[\n" + ",\n".join(EACH) + ",\n]",
    "array, utf-16 and crlf": INDENTED.replace("\n", "\r\n").encode("utf-16"),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped objects": "\n".join(line.replace(', "', ',\n "') for line in EACH),
} | {codec: CLEAN.encode(codec) for codec in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(read, form):
    assert items(read(SAVED[form])) == items(read(CLEAN))


def test_entries_know_the_line_they_begin_on(read):
    assert [e.line for e in read('\n{"a":1}\r\n\r\n{"a":2}')] == [2, 4]
    assert [e.line for e in read('[\n {\n"a":1\n},\n\n 7, {"a":\n2}]')] == [2, 6, 6]


@pytest.mark.parametrize(
    "first", ["[1, 2]", "[INFO] started", '[{"a": 1}]', "{", '{"a": [', '{"a":1,']
)
@pytest.mark.parametrize("indent", ["", "  "])
def test_a_bad_first_line_does_not_change_how_the_rest_is_read(read, first, indent):
    text = "".join(f"{indent}{line}\n" for line in [first, *EACH])
    assert [entry.text for entry in read(text)][1:] == EACH


@pytest.mark.parametrize("note", ["// exported today", "```json"])
def test_a_note_above_an_array_is_one_bad_entry(read, note):
    first, *rest = read(f"{note}\n{INDENTED}")
    assert (first, items(rest)) == ((1, note), items(read(CLEAN)))


def test_bytes_that_are_not_text_spoil_only_their_line(read):
    _, (_, _, fault), (_, _, last) = items(
        read(b'{"prompt":"a"}\n{"prompt":"\xe9"}\n{"prompt":"c"}')
    )
    assert "save the file as UTF-8" in fault.message
    assert json.loads(last.body)["prompt"] == "c"


@pytest.mark.parametrize("count", [2, 3, 4, 4096])
def test_zeros_at_the_start_of_a_utf8_file_spoil_only_its_first_line(read, count):
    first, *rest = items(read(bytes(count) + CLEAN.encode()))
    assert first[2].code == "invalid_json"
    assert rest == items(read(CLEAN))[1:]


def test_an_overlong_line_is_skipped_whole(read, monkeypatch):
    monkeypatch.setattr(entries, "MAX_ENTRY", 10)
    assert read("1234567890\n" + "x" * 200_000 + "\n{}") == [
        (1, "1234567890"),
        (2, None),
        (3, "{}"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[\n{"a": 1},\n{"a": "x},\n{"a": 3}]', ":3: a string is not closed"),
        ('[\n{"a": 1},\n{"a": 2,\n{"a": 3}]', ":3: the value that begins here has a bracket"),
        ('[\n{"a": 1},\n{"a": [2', ":3: the value that begins here is never closed"),
        ('[\n{"a": 1},\n"a": 2}]', ":3: this '}' closes nothing"),
        ('[\n{"a": 1},', ":2: the file ends before its array does"),
        (b"PAR1\x15\x04", "Parquet"),
        (b"\x1f\x8b\x08", "unpack"),
    ],
)
def test_a_file_whose_requests_cannot_be_told_apart_is_refused(read, text, message):
    with pytest.raises(ConfigError, match=message):
        read(text)


TEXT = st.text('[]{},"\\\n é', max_size=6)
VALUES = st.recursive(
    TEXT | st.integers(), lambda v: st.lists(v) | st.dictionaries(TEXT, v), max_leaves=4
)


@settings(derandomize=True, max_examples=60, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(VALUES, max_size=4), st.sampled_from([None, 1]), st.integers(1, 9))
def test_an_array_is_cut_the_same_wherever_chunks_end(read, monkeypatch, values, indent, chunk):
    monkeypatch.setattr(entries, "_CHUNK", chunk + 8)
    values = [{}, *values]
    assert [json.loads(e.text) for e in read(json.dumps(values, indent=indent))] == values


def test_an_array_on_one_line_is_never_held_whole(tmp_path):
    path = tmp_path / "in.json"
    path.write_text(json.dumps([{"prompt": "x" * 10_000}] * 1000))
    tracemalloc.start()
    try:
        with open_input(path) as source:
            assert sum(1 for _ in source) == 1000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 10
    finally:
        tracemalloc.stop()
