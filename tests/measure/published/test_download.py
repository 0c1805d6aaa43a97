import subprocess

import pytest
from measure.published.made_up import FIT, NAME, folder

from loratwin.core.errors import InputError
from loratwin.measure.published import download_published, import_published


def git(repository, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    command = ["git", "-C", repository, *identity, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def commit_all(repository):
    git(repository, "add", "--force", ".")
    git(repository, "commit", "--no-gpg-sign", "-m", "Add results")
    return git(repository, "rev-parse", "HEAD")


@pytest.fixture
def remote(checkout):
    git(checkout, "init")
    git(checkout, "config", "uploadpack.allowFilter", "true")
    return checkout.as_uri(), commit_all(checkout)


def test_download_is_the_pinned_commit_and_can_be_repeated(checkout, remote, tmp_path):
    expected = import_published(checkout)[NAME].runs
    (folder(checkout, "fit", f"{FIT}/_2_4_16_") / "time.npy").write_text("changed later")
    commit_all(checkout)
    for _ in range(2):
        download_published(tmp_path / "data", *remote)
        assert import_published(tmp_path / "data")[NAME].runs.equals(expected)


def test_unread_files_are_never_fetched(checkout, remote, tmp_path):
    unread = [
        checkout / "setup.py",
        folder(checkout, "fit", f"{FIT}/_2_4_16_") / "server_out.log",
        folder(checkout, "overhead", "overhead_small/output/_8_6_8__1_400_300") / "server_out.log",
    ]
    for path in unread:
        path.write_text("bulk")
    commit = commit_all(checkout)
    # Without the object, any attempt to fetch it fails.
    blob = git(checkout, "rev-parse", "HEAD:setup.py")
    (checkout / ".git" / "objects" / blob[:2] / blob[2:]).unlink()
    download_published(tmp_path / "data", remote[0], commit)
    assert not any((tmp_path / "data" / path.relative_to(checkout)).exists() for path in unread)


def test_failed_download_leaves_nothing_behind(remote, tmp_path):
    url, commit = remote
    for wrong in ((f"{url}-absent", commit), (url, "1" * 40)):
        with pytest.raises(InputError, match="Check the network"):
            download_published(tmp_path / "out" / "data", *wrong)
        assert not list((tmp_path / "out").iterdir())


def test_missing_git_is_explained(remote, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="needs git"):
        download_published(tmp_path / "data", *remote)


def test_folder_of_other_files_is_not_replaced(checkout, remote):
    with pytest.raises(InputError, match="Choose another folder"):
        download_published(checkout, *remote)
