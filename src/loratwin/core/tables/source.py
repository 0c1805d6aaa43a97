"""A user's files, folders and pipes, as unpacked bytes or as whole lines of text."""

import bz2
import codecs
import lzma
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from isal import igzip, isal_zlib

from loratwin.core.errors import InputError

MAX_FILES = 10_000
MAX_UNPACKED_BYTES = 16 * 2**30
MAX_LINE_BYTES = 256 * 2**20
STANDARD_INPUT = "-"
_BLOCK_BYTES = 2**20
# Hidden files, Excel's locks, and Spark's markers and unfinished copies.
_NO_DATA = (".", "~$", "README", "_SUCCESS", "_committed_", "_started_", "_temporary")
_UNPACKERS: dict[bytes, Any] = {
    b"\x1f\x8b": igzip.open,
    b"\x28\xb5\x2f\xfd": lambda stream: pa.CompressedInputStream(stream, "zstd"),
    b"BZh91AY&SY": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
}
_READ_ERRORS: tuple[Any, ...] = (OSError, EOFError, isal_zlib.error, lzma.LZMAError)
_ENCODINGS = ("utf-8", "utf-16", "cp1252", "cp1251", "gb18030")
# A benchmark writes its results several times over. Beside the first file, the others are skipped.
_RESULTS = {"profile_export.jsonl": "*", "benchmarks.json": "benchmarks.*"}


@dataclass
class Source:
    name: str  # for messages
    path: Path
    encoding: str | None = None  # as the user gave it
    # What folder names such as `adapter=billing/` say of every row, as Spark and Athena write them.
    partition: dict[str, str] = field(default_factory=dict)
    found_encoding: str | None = None

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        try:
            with self.path.open("rb") as stream:
                start = stream.peek(16)
                unpack = next((u for key, u in _UNPACKERS.items() if start.startswith(key)), None)
                yield unpack(stream) if unpack else stream
        except _READ_ERRORS as error:
            reason = getattr(error, "strerror", None) or error
            raise InputError(f"Cannot read {self.name}: {reason}. Check the file.") from error

    def start(self, size: int) -> bytes:
        with self.open() as stream:
            return stream.read(size)

    def unpacked(self, scratch: ExitStack) -> "Source":
        """The same content in a plain file, for formats that are read from their end."""
        with self.open() as stream:
            if stream.seekable() and not isinstance(stream, igzip.IGzipFile):
                return self
            return Source(self.name, _spooled(self.name, stream, scratch), None, self.partition)

    def blocks(self) -> Iterator[bytes]:
        """Whole lines in UTF-8, each ending in a line feed."""
        pending: list[bytes] = []
        pending_bytes, after_return = 0, False
        for block in self._utf8():
            if after_return:
                block = block.removeprefix(b"\n")
            if after_return := b"\r" in block:
                after_return = block.endswith(b"\r")
                block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            if end := block.rfind(b"\n") + 1:
                yield b"".join((*pending, memoryview(block)[:end]))
                pending, pending_bytes = [], 0
            pending.append(block[end:])
            pending_bytes += len(block) - end
            if pending_bytes > MAX_LINE_BYTES:
                raise InputError(
                    f"{self.name} has a line of over {MAX_LINE_BYTES // 2**20} MiB. "
                    "Give CSV or JSON Lines, with one row on each line."
                )
        if pending_bytes:
            pending.append(b"\n")
            yield b"".join(pending)

    def _utf8(self) -> Iterator[bytes]:
        decoder = _decoder(self.encoding) if self.encoding else None
        total_bytes = 0
        with self.open() as stream:
            try:
                while block := stream.read(_BLOCK_BYTES):
                    total_bytes += len(block)
                    if total_bytes > MAX_UNPACKED_BYTES:
                        raise too_large(self.name)
                    if decoder is None and not block.isascii():
                        block += stream.read(_BLOCK_BYTES)
                        self.found_encoding = _encoding_of(block)
                        decoder = _decoder(self.found_encoding)
                    # Files that were joined have a byte order mark in the middle too.
                    yield decoder.decode(block).replace("\ufeff", "").encode() if decoder else block
                if decoder:
                    decoder.decode(b"", final=True)
            except UnicodeError as error:
                raise InputError(
                    f"{self.name} is not all in one encoding ({error}). "
                    "Save it as UTF-8, or give --encoding."
                ) from error


def find_sources(
    paths: Sequence[str | Path | Source], encoding: str | None, scratch: ExitStack
) -> list[Source]:
    """Each file once. Pipes are saved for as long as `scratch` is open, since we read twice."""
    sources = [each for each in paths if isinstance(each, Source)]
    for path in (Path(each) for each in paths if not isinstance(each, Source)):
        if str(path) == STANDARD_INPUT:
            name = "standard input"
            sources.append(Source(name, _spooled(name, sys.stdin.buffer, scratch), encoding))
        elif path.is_dir():
            sources += _in_folder(path, encoding)
        elif path.exists() and not path.is_file():
            with path.open("rb") as stream:
                sources.append(Source(str(path), _spooled(str(path), stream, scratch), encoding))
        else:
            sources.append(Source(str(path), path, encoding))
    first_with: dict[str, Source] = {}
    for source in sources:
        first = first_with.setdefault(os.path.realpath(source.path), source)
        if first is not source:
            raise InputError(f"{source.name} is {first.name} once more. Give each file once.")
    return sources


def too_large(name: str) -> InputError:
    limit = f"{MAX_UNPACKED_BYTES // 2**30} GiB unpacked"
    return InputError(f"{name} is over the limit of {limit}. Give a part of it.")


def _in_folder(root: Path, encoding: str | None) -> list[Source]:
    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check the folder.")

    def is_data(name: str) -> bool:
        return not name.startswith(_NO_DATA)

    sources = []
    for folder, subfolders, files in os.walk(root, onerror=refuse, followlinks=True):
        for best in _RESULTS.keys() & files:
            subfolders[:], files = (
                [name for name in names if name == best or not fnmatch(name, _RESULTS[best])]
                for names in (subfolders, files)
            )
        subfolders[:] = sorted(filter(is_data, subfolders))
        within = Path(folder).relative_to(root).parts
        partition = dict(name.split("=", 1) for name in within if "=" in name)
        for path in (Path(folder, name) for name in sorted(filter(is_data, files))):
            if path.is_file() or not path.exists():
                sources.append(Source(str(path), path, encoding, partition))
        if len(sources) > MAX_FILES:
            raise InputError(f"{root} has over {MAX_FILES:,} files. Give fewer, or join them.")
    if not sources:
        raise InputError(f"{root} holds no file. Give the folder with your logs.")
    return sources


def _spooled(name: str, stream: IO[bytes], scratch: ExitStack) -> Path:
    copy = scratch.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
    since_line_end = 0
    while block := stream.read(_BLOCK_BYTES):
        copy.write(block)
        since_line_end = 0 if b"\n" in block or b"\r" in block else since_line_end + len(block)
        if copy.tell() > MAX_UNPACKED_BYTES:
            raise too_large(name)
        if since_line_end > 2 * MAX_LINE_BYTES:
            break  # an endless line, which reading the copy refuses
    copy.flush()
    return Path(copy.name)


def _encoding_of(block: bytes) -> str:
    """From its distinct words that are not ASCII, which a log's numbers would drown."""
    import chardet

    words = dict.fromkeys(word for word in re.findall(rb"[@-\xff]+", block) if not word.isascii())
    found = chardet.detect(b" ".join(words), include_encodings=_ENCODINGS)["encoding"]
    return (found or "utf-8").lower()


def _decoder(encoding: str) -> codecs.IncrementalDecoder:
    try:
        "".encode(encoding)
    except (LookupError, ValueError) as error:
        raise InputError(
            f"--encoding is {encoding!r}. Give one such as utf-8, utf-16, cp1252 or shift_jis."
        ) from error
    return codecs.getincrementaldecoder(encoding)()
