"""Fetching the data files, and nothing else, from the authors' repository."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from loratwin.core.errors import InputError
from loratwin.core.storage.files import atomic_path
from loratwin.measure.published.layout import COMMIT, REPOSITORY_URL, TREES, place_of

STAMP = "SOURCE.txt"
STALL_S = 60
_ALTERNATIVE = "or give the path of the archive or of a checkout instead"
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY")


def download_published(target: str | Path, url: str = REPOSITORY_URL, commit: str = COMMIT) -> None:
    """Fill the folder `target`, whole or not at all. Progress goes to standard error."""
    target = Path(target).resolve()
    if not re.fullmatch(r"[0-9a-f]{40}", commit):
        raise InputError(f"The commit is {commit!r}: give its full 40-digit hash.")
    if target.exists() and not _may_replace(target):
        raise InputError(f"{target} exists and is no earlier download. Choose another folder.")
    if shutil.which("git") is None:
        raise InputError(f"Downloading the published data needs git. Install it, {_ALTERNATIVE}.")
    if Path(url).is_dir():
        url = Path(url).resolve().as_uri()

    with atomic_path(target) as scratch:
        scratch.mkdir()
        _git(scratch, url, "init", "--quiet")
        _git(scratch, url, "remote", "add", "--", "origin", url)
        print(f"Listing {url} at {commit[:12]}", file=sys.stderr, flush=True)
        shallow = ("--progress", "--depth=1", "--filter=blob:none", "--no-tags")
        _git(scratch, url, "fetch", *shallow, "origin", commit)
        roots = [tree.root for tree in TREES.values()]
        listing = _git(scratch, url, "ls-tree", "-r", "-z", "--name-only", commit, "--", *roots)
        paths = [path for path in listing.split("\0") if place_of(path)]
        if not paths:
            raise InputError(f"{url} has no published measurements at {commit}. Check both.")

        print(f"Downloading {len(paths):,} data files", file=sys.stderr, flush=True)
        patterns = scratch / ".git" / "info" / "sparse-checkout"
        patterns.parent.mkdir(exist_ok=True)
        patterns.write_text("".join(f"/{path}\n" for path in paths))
        _git(scratch, url, "checkout", "--progress", "--detach", commit)
        # git can report success although it failed to fetch some files.
        if not all((scratch / path).exists() for path in paths):
            raise InputError(f"The download from {url} broke off. Try again, {_ALTERNATIVE}.")
        shutil.rmtree(scratch / ".git")
        (scratch / STAMP).write_text(f"Data files of {url} at commit {commit}\n")


def _may_replace(target: Path) -> bool:
    return target.is_dir() and ((target / STAMP).is_file() or not any(target.iterdir()))


def _git(folder: Path, url: str, *arguments: str) -> str:
    settings = (
        "core.sparseCheckout=true",
        "core.sparseCheckoutCone=false",
        "core.autocrlf=false",
        "advice.detachedHead=false",
        "gc.auto=0",
        "maintenance.auto=false",
        "http.lowSpeedLimit=1",
        f"http.lowSpeedTime={STALL_S}",
    )
    # Inside a git hook these variables would point git at the user's own repository.
    environment = {key: os.environ[key] for key in os.environ if key not in _REPOSITORY_VARIABLES}
    result = subprocess.run(
        ["git", *(word for setting in settings for word in ("-c", setting)), *arguments],
        cwd=folder,
        env=environment | {"GIT_TERMINAL_PROMPT": "0"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        check=False,
    )
    if result.returncode:
        raise InputError(
            f"Cannot download from {url}: git {arguments[0]} failed, as it says above. "
            f"Check the network, the address and the commit, {_ALTERNATIVE}."
        )
    return result.stdout.decode(errors="replace")
