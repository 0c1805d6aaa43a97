"""A damaged intermediate file, or a full disk, stops a job with one line that names it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.toy import LLAMA
from workflow.project import ROOT

from loratwin.core.errors import InputError
from loratwin.measure import Measurements
from loratwin.paper.pipeline.intermediates import read_labels
from loratwin.paper.pipeline.job import logged

LABELS = "rates,ranks,feasible,adapters,slots,total_tok_s\n0.1,8,True,32,16,900\n3.2,8,False,,,\n"
DAMAGE = {
    "empty": "",
    "cut in a row": LABELS[:-6],
    "cut between rows": LABELS.removesuffix("3.2,8,False,,,\n"),
    "zeros": LABELS.replace("900", "\0\0\0"),
    "word for a number": LABELS.replace("32", "many"),
    "lost answer": LABELS.replace("32", ""),
    "lost column": LABELS.replace("slots", "x"),
    "no scenario": LABELS.replace("0.1", "fast"),
}
needs_full_device = pytest.mark.skipif(not Path("/dev/full").exists(), reason="no /dev/full")


def test_whole_labels_are_read(tmp_path):
    (tmp_path / "labels.csv").write_text(LABELS)
    assert read_labels(tmp_path / "labels.csv", 2).feasible.tolist() == [True, False]


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_labels_are_named(tmp_path, damage):
    (tmp_path / "labels.csv").write_text(DAMAGE[damage])
    with pytest.raises(InputError, match=r"labels\.csv is damaged .* Delete it"):
        read_labels(tmp_path / "labels.csv", 2)


@pytest.mark.parametrize(
    ("name", "whole", "broken", "reason"),
    [
        ("runs", "\nfit,", "\ntrain,", "row 1 has split train"),
        ("loads", "\n8,", "\n-8,", "row 1 has rank -8"),
        ("capacity", "True,2048", "True,inf", "row 1 has kv_tokens inf"),
    ],
)
def test_impossible_measurement_is_named(tmp_path, name, whole, broken, reason):
    folder = shutil.copytree(ROOT / "resources" / "cpu-micro-llama", tmp_path / "measured")
    path = folder / f"{name}.csv"
    path.write_text(path.read_text().replace(whole, broken, 1))
    with pytest.raises(InputError, match=rf"{name}\.csv is damaged \({reason}"):
        Measurements.load(folder)


@needs_full_device
def test_job_on_a_full_disk_ends_with_one_line():
    with pytest.raises(SystemExit, match="No space left"), logged("/dev/full"):
        print("progress")


@needs_full_device
def test_command_on_a_full_disk_ends_with_one_line():
    words = f"-m loratwin memory --profile {LLAMA} --slots 8 --rank 8".split()
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([sys.executable, *words], stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 2
    assert done.stderr.decode().splitlines() == [
        "Error: No space left on device. Check the path and the free space."
    ]
