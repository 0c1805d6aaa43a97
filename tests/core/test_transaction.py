import errno
import itertools
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from loratwin.core.errors import InputError
from loratwin.core.storage.transaction import recover, replacing_files

NAMES = ("changed", "removed", "added")
OLD = {"changed": "old", "removed": "old", "mine": "mine"}
NEW = {"changed": "new", "added": "new", "mine": "mine"}
# Fails at the given operation on the file system, in the given way.
WRITER = """
import errno, os, signal, sys
from pathlib import Path
from loratwin.core.storage.transaction import replacing_files

folder, way, left = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])

def fail(event, arguments):
    global left
    if event in ("open", "os.mkdir", "os.symlink", "os.rename", "os.remove", "os.rmdir"):
        left -= 1
        if left == -1:
            print("failed", flush=True)
            if way == "full disk":
                raise OSError(errno.ENOSPC, "No space left on device")
            if way == "Ctrl-C":
                raise KeyboardInterrupt
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(fail)
with replacing_files(folder, ("changed", "removed", "added")) as scratch:
    for name in ("changed", "added"):
        (scratch / name).write_text("new")
os._exit(0)
"""


def filled(folder):
    folder.mkdir(exist_ok=True)
    for name, text in OLD.items():
        (folder / name).write_text(text)
    return folder


def shown(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.is_file()}


def write(folder, text="new"):
    with replacing_files(folder, NAMES) as scratch:
        for name in ("changed", "added"):
            (scratch / name).write_text(text)


@pytest.mark.parametrize("way", ["kill", "Ctrl-C", "full disk"])
def test_folder_is_all_old_or_all_new_wherever_the_writer_stops(tmp_path, way):
    seen = []
    for step in itertools.count():
        folder = filled(tmp_path / str(step))
        command = [sys.executable, "-c", WRITER, folder, way, str(step)]
        done = subprocess.run(command, capture_output=True)
        if not done.stdout:
            break
        assert way != "kill" or done.returncode == -signal.SIGKILL
        seen.append(shown(folder))
        assert seen[-1] in (OLD, NEW), step
        recover(folder)
        assert (shown(folder), set(os.listdir(folder))) == (seen[-1], set(seen[-1]))  # noqa: PTH208
        assert not any(path.is_symlink() for path in folder.iterdir())
    assert (done.returncode, shown(folder)) == (0, NEW)
    assert OLD in seen and NEW in seen


def test_failed_first_write_leaves_no_folder(tmp_path):
    refusal = pytest.raises(InputError, match=r"Cannot write in .*out: No space")
    with refusal, replacing_files(tmp_path / "out", NAMES):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert not (tmp_path / "out").exists()


def test_writers_at_once_do_not_mix_their_files(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, [tmp_path] * 32, map(str, range(32))))
    assert len(set(shown(tmp_path).values())) == 1


def test_file_system_without_links_is_written_too(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "symlink", refuse)
    write(filled(tmp_path))
    assert shown(tmp_path) == NEW
