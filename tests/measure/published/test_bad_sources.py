import io
import lzma
import shutil

import numpy as np
import pytest
from measure.published import made_up
from measure.published.made_up import FIT, folder

from loratwin.core.errors import InputError
from loratwin.measure.published import cases, import_published


def npy(values):
    stream = io.BytesIO()
    np.save(stream, values)
    return stream.getvalue()


def npy_claiming_terabytes():
    stream = io.BytesIO()
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
    np.lib.format.write_array_header_1_0(stream, header)
    return stream.getvalue()


ARCHIVE_DAMAGE = {
    "empty": lambda whole: b"",
    "half": lambda whole: whole[: len(whole) // 2],
    "no footer": lambda whole: whole[:-4],
    "text": lambda whole: b"<html>Not found</html>",
    "no tar": lambda whole: lzma.compress(b"words " * 500),
    "tar cut between files": lambda whole: lzma.compress(lzma.decompress(whole)[:1536]),
}
FILE_DAMAGE = {
    "empty": ("time.npy", b""),
    "cut": ("time.npy", npy(np.arange(7.0))[:-8]),
    "pickled": ("time.npy", npy(np.array([{}], object))),
    "huge": ("time.npy", npy_claiming_terabytes()),
    "nan": ("num_running.npy", npy(np.full(7, np.nan))),
    "cut log": ("log_5.out", made_up.run_log().encode()[:-40]),
    "binary log": ("log_5.out", bytes(100)),
}


@pytest.mark.parametrize("damage", ARCHIVE_DAMAGE)
def test_damaged_archive_is_named(checkout, tmp_path, damage):
    archive = made_up.write_archive(checkout, tmp_path / "raw.tar.xz")
    archive.write_bytes(ARCHIVE_DAMAGE[damage](archive.read_bytes()))
    with pytest.raises(InputError, match=r"raw\.tar\.xz is not a whole .* again"):
        import_published(archive)


@pytest.mark.parametrize("damage", FILE_DAMAGE)
def test_damaged_file_is_named(checkout, damage):
    name, content = FILE_DAMAGE[damage]
    (folder(checkout, "fit", f"{FIT}/_2_4_16_") / name).write_bytes(content)
    with pytest.raises(InputError, match=rf"_2_4_16_/{name} is damaged .* again"):
        import_published(checkout)


def test_finished_run_without_its_time_series_is_named(checkout):
    (folder(checkout, "fit", f"{FIT}/_2_4_16_") / "num_waiting.npy").unlink()
    with pytest.raises(InputError, match=r"_2_4_16_ is damaged \(it lacks num_waiting"):
        import_published(checkout)


def test_file_over_the_size_limit_is_refused(checkout, monkeypatch):
    monkeypatch.setattr(cases, "MAX_FILE_BYTES", 100)
    with pytest.raises(InputError, match="over the limit"):
        import_published(checkout)


def test_missing_part_is_named(checkout):
    shutil.rmtree(folder(checkout, "loading", ""))
    with pytest.raises(InputError, match=r"lacks .*predictor_loading/llama"):
        import_published(checkout)


def test_empty_folder_and_wrong_path_say_what_to_give(tmp_path):
    for source in (tmp_path, tmp_path / "absent"):
        with pytest.raises(InputError, match=r"Give .*\.tar\.xz archive"):
            import_published(source)
