"""Streams the entries of a batch's input: JSON Lines, a JSON array or indented objects."""

import codecs
import contextlib
import io
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import orjson

from serve_app.config.temp_folder import temporary_file, writing_temp
from serve_app.errors import ConfigError

MAX_ENTRY = 64 * 2**20
"""In characters. The ingress takes no larger body by default."""
UNDECODED = "\udcff"
"""Stands for bytes that are not text, so that they spoil one entry and not the file."""

_CHUNK = 2**16
# Files joined with `cat` have a byte-order mark in the middle, and DOS ends them with Ctrl-Z.
_PADDING = " \t\n\f\v,\ufeff\x1a\xa0\u200b"
_TOKEN = re.compile(r'"(?:[^"\\\n]++|\\.)*+"|[][{},"]')
_DOCUMENT = re.compile(r'\[[ \t]*\n|\[\s*[]{]|\{[ \t]*\n\s*"|\{[^\n]*[,{[][ \t]*\n[ \t]+["{](?!")')
_PREAMBLE = re.compile(r"\A(?:(?://|#|```).*\n\s*)+")
_NOT_TEXT = {
    b"PAR1": "a Parquet file; read it with Ray Data and use serve_app.add_completions",
    b"\x1f\x8b": "compressed; unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed; unpack it first",
    b"PK\x03\x04": "a ZIP archive or a spreadsheet; save it as JSON Lines",
}

codecs.register_error("drover-mark", lambda error: (UNDECODED, getattr(error, "end", 0)))


class InputEntry(NamedTuple):
    line: int
    """The number of the line on which it begins."""
    text: str | None
    """None when it is longer than MAX_ENTRY."""


class InputFile:
    """Can be read more than once. An editor that replaces the file meanwhile changes nothing."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self.path = path
        file.seek(0)
        start = file.read(4)
        for mark, what in _NOT_TEXT.items():
            if start.startswith(mark):
                raise ConfigError(f"{path} is {what}")
        encoding = json.detect_encoding(start)
        if encoding == "utf-32-be":
            # With no byte-order mark, leading zeros are more likely damage in a UTF-8 file.
            encoding = "utf-8"
        self._text = io.TextIOWrapper(file, encoding, "drover-mark")

    def __iter__(self) -> Iterator[InputEntry]:
        try:
            self._text.seek(0)
            whole = _is_document(self._text.read(_CHUNK))
            self._text.seek(0)
            yield from _values(self._text, self.path) if whole else _lines(self._text)
        except OSError as error:
            raise ConfigError(f"cannot read {self.path}: {error.strerror}") from None


@contextlib.contextmanager
def open_input(path: Path) -> Iterator[InputFile]:
    with contextlib.ExitStack() as stack:
        try:
            file: IO[bytes] = stack.enter_context(path.open("rb"))
            if not file.seekable():
                what = f"a copy of {path}"
                pipe, file = file, stack.enter_context(temporary_file(what))
                with writing_temp(what):
                    shutil.copyfileobj(pipe, file)
                    file.flush()
            source = InputFile(path, file)
        except OSError as error:
            raise ConfigError(f"cannot read {path}: {error.strerror}") from None
        yield source


def _is_document(head: str) -> bool:
    """Whether this begins an array or indented objects, and not one value on each line."""
    head = _PREAMBLE.sub("", head.lstrip(_PADDING))
    first, _, rest = head.partition("\n")
    if not rest.strip(_PADDING):
        return head.startswith("[")
    return bool(_DOCUMENT.match(head)) and not _is_json(first)


def _is_json(text: str) -> bool:
    try:
        orjson.loads(text.strip(_PADDING))
    except orjson.JSONDecodeError:
        return False
    return True


def _lines(file: IO[str]) -> Iterator[InputEntry]:
    number = 0
    while text := file.readline(MAX_ENTRY + 1):
        number += 1
        if len(text) > MAX_ENTRY and not text.endswith("\n"):
            while text and not text.endswith("\n"):
                text = file.readline(_CHUNK)
            yield InputEntry(number, None)
        elif text := text.strip(_PADDING):
            yield InputEntry(number, text)


class _Scanner:
    """Yields the brackets and commas outside strings, and buffers text until `cut` takes it."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self._file, self._path = file, path
        self._text = ""
        self._start = self._at = 0
        self._line = 1

    def __iter__(self) -> Iterator[str]:
        while True:
            token = _TOKEN.search(self._text, self._at)
            if token and token[0] != '"':
                self._at = token.end()
                if self._text[token.start()] != '"':
                    yield token[0]
                continue
            # Either nothing is left, or a string that the next chunk may end.
            self._at = token.start() if token else len(self._text)
            if token and "\n" in self._text[self._at :]:
                raise self.broken("a string is not closed on its line")
            if not self._read():
                if token:
                    raise self.broken("the file ends inside a string")
                return

    def _read(self) -> bool:
        kept = len(self._text) - self._start
        if kept > MAX_ENTRY:
            raise self.unclosed(f"is not closed within {MAX_ENTRY // 2**20} MiB")
        more = self._file.read(max(_CHUNK, kept))
        self._text = self._text[self._start :] + more
        self._start, self._at = 0, self._at - self._start
        return bool(more)

    def cut(self, drop: int = 0, keep: int = 0) -> Iterator[InputEntry]:
        """Yield the text so far. Its last bracket or comma may be dropped, or kept for later."""
        end = self._at - keep
        line = self._first_line()
        text = self._text[self._start : end - drop].strip(_PADDING)
        self._line += self._text.count("\n", self._start, end)
        self._start = end
        if text:
            yield InputEntry(line, text)

    def _first_line(self) -> int:
        text = self._text[self._start : self._at]
        return self._line + text.count("\n", 0, len(text) - len(text.lstrip(_PADDING)))

    def broken(self, why: str) -> ConfigError:
        line = self._line + self._text.count("\n", self._start, self._at)
        return self._error(line, why)

    def unclosed(self, why: str) -> ConfigError:
        return self._error(self._first_line(), f"the value that begins here {why}")

    def _error(self, line: int, why: str) -> ConfigError:
        return ConfigError(
            f"{self._path}:{line}: {why}, so the requests in this JSON document cannot be told "
            "apart; repair it, or put one request on each line"
        )


def _values(file: IO[str], path: Path) -> Iterator[InputEntry]:
    """The elements of top-level arrays, and top-level objects."""
    scanner = _Scanner(file, path)
    in_array, closers = False, list[str]()
    for mark in scanner:
        if mark == "[" and not in_array and not closers:
            in_array = True
            yield from scanner.cut(drop=1)
        elif mark in "[{":
            if not closers:
                yield from scanner.cut(keep=1)
            closers.append("]" if mark == "[" else "}")
        elif mark == ",":
            if not closers:
                yield from scanner.cut(drop=1)
        elif closers:
            if closers.pop() != mark:
                raise scanner.unclosed("has a bracket too few or too many")
            if not closers:
                yield from scanner.cut()
        elif mark == "]" and in_array:
            in_array = False
            yield from scanner.cut(drop=1)
        else:
            raise scanner.broken(f"this '{mark}' closes nothing")
    if closers:
        raise scanner.unclosed("is never closed")
    if in_array:
        raise scanner.broken("the file ends before its array does")
    yield from scanner.cut()
