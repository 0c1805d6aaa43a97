"""One folder of the published data, gathered from files that arrive in any order."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from loratwin.core.errors import InputError
from loratwin.measure.published.client_log import ClientLog, parse_client_log, parse_paper_log
from loratwin.measure.published.series import parse_series
from loratwin.measure.published.server_log import ServerLog, parse_server_log, refused_to_start
from loratwin.measure.published.sources import MEND, DataFile, data_files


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
