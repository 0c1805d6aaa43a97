"""Each folder of the published data, from an archive or a checkout, whose files have any order."""

import lzma
import re
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from loratwin.core.errors import InputError
from loratwin.core.storage.files import read_bytes
from loratwin.measure.published.layout import TREES, Place, place_of
from loratwin.measure.published.logs import (
    ClientLog,
    ServerLog,
    parse_client_log,
    parse_paper_log,
    parse_series,
    parse_server_log,
    refused_to_start,
)

MEND = "Get the published data again."
# Longer step logs are skipped, so that the archive and a full checkout calibrate alike.
MAX_STEP_LOG_BYTES = 4 * 2**20
MAX_FILE_BYTES = 32 * 2**20
MAX_DATA_BYTES = 768 * 2**20
MAX_ARCHIVE_BYTES = 64 * 2**30
MAX_ARCHIVE_MEMBERS = 500_000


class DataFile(NamedTuple):
    label: str  # its name in messages
    place: Place
    content: bytes


def data_files(source: Path) -> Iterator[DataFile]:
    if not source.is_dir() and not source.is_file():
        raise InputError(
            f"{source} is no file or folder. "
            "Give the .tar.xz archive, or a checkout of the authors' repository."
        )
    total_bytes = 0
    for file in _checkout_files(source) if source.is_dir() else _archive_files(source):
        total_bytes += len(file.content)
        if total_bytes > MAX_DATA_BYTES:
            raise InputError(f"{source} holds far more than the published data. Check the path.")
        yield file


def _is_read(label: str, place: Place, size_bytes: int) -> bool:
    is_step_log = place.file == "server_out.log" and place.tree in ("backbone", "overhead")
    if is_step_log and size_bytes > MAX_STEP_LOG_BYTES:
        return False
    if size_bytes > MAX_FILE_BYTES:
        raise InputError(f"{label} is over the limit of {MAX_FILE_BYTES // 2**20} MiB. {MEND}")
    return True


def _checkout_files(checkout: Path) -> Iterator[DataFile]:
    for tree in TREES.values():
        for path in sorted((checkout / tree.root).rglob("*")):
            place = place_of(path.relative_to(checkout).as_posix())
            if place and path.is_file() and _is_read(str(path), place, path.stat().st_size):
                yield DataFile(str(path), place, read_bytes(path, MAX_FILE_BYTES))


def _archive_files(path: Path) -> Iterator[DataFile]:
    try:
        with lzma.open(path) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
            for count, member in enumerate(archive):
                if count > MAX_ARCHIVE_MEMBERS or member.offset + member.size > MAX_ARCHIVE_BYTES:
                    raise InputError(f"{path} is too large to be the published data. Check it.")
                label, place = f"{member.name} in {path}", place_of(member.name)
                if place and member.isfile() and _is_read(label, place, member.size):
                    content = archive.extractfile(member)
                    assert content is not None
                    yield DataFile(label, place, content.read())
            # xz verifies its checksum only at the end, past tar's padding.
            padding = stream.read(2**20)
            if not padding or any(padding):
                raise tarfile.ReadError("its end marker is missing")
    except (lzma.LZMAError, tarfile.TarError, EOFError) as error:
        raise InputError(f"{path} is not a whole .tar.xz archive ({error}). {MEND}") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


@dataclass
class Case:
    label: str
    tree: str
    model: str
    name: str
    client: ClientLog | None = None
    server: ServerLog | None = None
    paper: dict[str, float] | None = None
    refused: bool = False
    series: dict[str, np.ndarray] = field(default_factory=dict)
    job: int = -1

    @property
    def numbers(self) -> list[int]:
        """The settings in the name of the last folder, such as `_64_160_16_`."""
        return [int(word) for word in re.findall(r"\d+", self.name.rpartition("/")[2])]

    def add(self, file: DataFile) -> None:
        name = file.place.file
        if name.endswith(".npy"):
            self.series[name.removesuffix(".npy")] = parse_series(file.content)
            return
        # Two jobs that shared a folder left a hole of zeros in its server log.
        if b"\0" in file.content and not (name == "server_out.log" and b"INFO " in file.content):
            raise ValueError("it is not text")
        text = file.content.decode(errors="replace")
        if name == "server_err.log":
            self.refused = refused_to_start(text)
        elif name == "server_out.log":
            self.server = parse_server_log(text)
        else:
            self._add_job(int(name.removeprefix("log_").removesuffix(".out")), text)

    def _add_job(self, job: int, text: str) -> None:
        """Jobs were resubmitted into the same folder: the last one with a result counts."""
        if job < self.job:
            return
        if self.tree == "paper":
            if paper := parse_paper_log(text):
                self.paper, self.job = paper, job
        elif client := parse_client_log(text):
            self.client, self.job = client, job


@contextmanager
def blaming(label: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, OverflowError) as error:
        raise InputError(f"{label} is damaged ({str(error).rstrip('.')}). {MEND}") from error


def read_cases(source: Path) -> list[Case]:
    cases: dict[tuple[str, str, str], Case] = {}
    for file in data_files(source):
        key = file.place[:3]
        if key not in cases:
            cases[key] = Case(file.label.replace(f"/{file.place.file}", ""), *key)
        with blaming(file.label):
            cases[key].add(file)
    return [cases[key] for key in sorted(cases)]
