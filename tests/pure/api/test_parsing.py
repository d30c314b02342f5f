import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serve_app.api.body import parse_body
from serve_app.api.generation.filters import CallReader, StopReader
from serve_app.api.request import prefixes
from serve_app.api.sse import EventParser
from serve_app.config.ingress import Limits
from serve_app.errors import BadRequest, TooLarge

seeded = settings(derandomize=True, deadline=None, max_examples=100)
cuts = st.lists(st.integers(0, 120), max_size=12)
tricky = st.text('{}[]",:\\ aé😀', max_size=6)
values = st.recursive(
    tricky | st.integers(0, 9),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(tricky, inner, max_size=2),
    max_leaves=8,
)


def pieces(whole, places):
    edges = [0, *sorted(places), max([len(whole), *places])]
    return [whole[start:end] for start, end in pairwise(edges)]


def depth(value):
    inner = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth, inner), default=0) if isinstance(value, dict | list) else 0


@seeded
@given(
    st.lists(st.lists(st.text("data: é😀\u2028{", max_size=8), min_size=1, max_size=2), max_size=5),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["", ": ping\n", ": ping\n\n", "event: x\n", "\n"]),
    cuts,
)
def test_events_survive_any_byte_boundaries(events, newline, noise, places):
    text = "".join(noise + "".join(f"data: {x}\n" for x in lines) + "\n" for lines in events)
    data = (text + "data: unfinished").replace("\n", newline).encode()
    for split in (pieces(data, places), [bytes([byte]) for byte in data]):
        parser = EventParser()
        found = [item.decode() for piece in split for item in parser.feed(piece)]
        assert found == ["\n".join(lines) for lines in events]


@seeded
@given(values, st.integers(3, 8))
def test_depth_is_exact_whatever_strings_hold(value, wrappers):
    for _ in range(wrappers):
        value = {'"[': value}
    data = json.dumps(value).encode()
    if depth(value) <= 8:
        assert parse_body(data, Limits(max_depth=8)) == value
    else:
        with pytest.raises(BadRequest, match="nested"):
            parse_body(data, Limits(max_depth=8))


@pytest.mark.parametrize("item", [b"{}", b"0", b'""', b'"a"', b"[[]]"])
def test_too_many_values_are_refused_before_parsing(item):
    with pytest.raises(TooLarge):
        parse_body(b'{"a":[' + (item + b",") * 1_000_001, Limits())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_body_reads_the_same_however_it_was_saved(encoding):
    assert parse_body('{"a":\r\n"é😀"}\r\n'.encode(encoding), Limits()) == {"a": "é😀"}


@seeded
@given(st.lists(st.tuples(tricky, st.dictionaries(tricky, values, max_size=2)), max_size=3), cuts)
def test_forced_calls_are_read_at_any_boundaries(calls, places):
    text = json.dumps([{"name": name, "arguments": given} for name, given in calls], indent=1)
    reader, names, arguments = CallReader(), [], {}
    for delta in (delta for piece in pieces(text, places) for delta in reader.feed(piece)):
        names += [delta["function"]["name"]] if "id" in delta else []
        arguments[delta["index"]] = (
            arguments.get(delta["index"], "") + delta["function"]["arguments"]
        )
    assert list(zip(names, map(json.loads, arguments.values()), strict=True)) == calls


@seeded
@given(st.text("ab", max_size=20), st.text("ab", min_size=1, max_size=4), cuts)
def test_a_stop_sequence_is_found_at_any_boundaries(text, stop, places):
    reader, sent = StopReader([stop, "c"]), ""
    for piece in pieces(text, places):
        sent += "" if reader.found else reader.feed(piece)
    sent += "" if reader.found else reader.feed("", last=True)
    assert (sent, reader.found) == (text.partition(stop)[0], stop if stop in text else None)


def test_text_prefixes_chain_by_block_and_end_with_the_whole():
    opening = "é" * (2 * prefixes.BLOCK)
    short, longer = prefixes.of_text(opening), prefixes.of_text(opening + "more")
    assert (len(longer.digests), longer.digests[:2]) == (3, short.digests)
    assert longer.affinity == short.affinity != prefixes.of_text("x" + opening).affinity
    huge = "x" * (prefixes.BLOCK * prefixes.MAX_BLOCKS * 2)
    one, other = prefixes.of_text(huge + "a").digests, prefixes.of_text(huge + "b").digests
    assert (len(one), one[:-1]) == (prefixes.MAX_BLOCKS, other[:-1])
    assert one[-1] != other[-1]
