import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from loratwin.core.errors import InputError
from loratwin.measure.environments import RECIPES, cpu_server, ensure_environment
from loratwin.measure.environments.cache import cache_root, cached_folder
from loratwin.measure.environments.commands import run
from loratwin.measure.environments.cpu_server import replace_once


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LORATWIN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_folder_is_built_once_for_each_key(cache):
    built = []
    first, again, other = (cached_folder("toy", key, built.append) for key in "aab")
    assert first == again
    assert built == [first, other]
    assert cache in first.parents


@pytest.mark.parametrize("failure", [InputError, KeyboardInterrupt])
def test_failed_build_leaves_no_folder(cache, failure):
    def fail(folder):
        (folder / "half").touch()
        raise failure

    with pytest.raises(failure):
        cached_folder("toy", "a", fail)
    assert not any(path.is_dir() for path in (cache / "vllm").iterdir())


def test_what_a_killed_builder_left_is_built_afresh():
    folder = cached_folder("toy", "a", lambda folder: (folder / "half").touch())
    (folder / ".complete").unlink()
    cached_folder("toy", "a", lambda folder: None)
    assert not (folder / "half").exists()


def test_second_builder_waits_for_the_first(monkeypatch):
    is_waiting, built = threading.Event(), []
    monkeypatch.setattr("loratwin.measure.environments.cache.note", lambda _: is_waiting.set())

    def fill(folder):
        built.append(is_waiting.wait(60))

    with ThreadPoolExecutor(2) as pool:
        assert len(set(pool.map(cached_folder, ["toy"] * 2, "aa", [fill] * 2))) == 1
    assert built == [True]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have their own cache folders")
def test_cache_is_in_the_home_unless_a_variable_moves_it(cache, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache_root() == cache
    monkeypatch.delenv("LORATWIN_CACHE")
    assert cache_root() == tmp_path / "xdg" / "loratwin"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache_root() == tmp_path / ".cache" / "loratwin"


def test_unwritable_cache_names_the_variable(cache):
    cache.touch()
    with pytest.raises(InputError, match="LORATWIN_CACHE"):
        cached_folder("toy", "a", print)


def test_unknown_environment_is_refused_with_the_known_ones():
    with pytest.raises(InputError, match="server-gpu"):
        ensure_environment("server")


def test_failed_command_shows_the_end_of_its_output():
    with pytest.raises(InputError, match="no such wheel"):
        run([sys.executable, "-c", "raise SystemExit('no such' + ' wheel')"])


def test_cpu_server_names_what_the_machine_lacks(monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(cpu_server.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(cpu_server, "_processor_flags", lambda: {"avx2", "f16c"})
    monkeypatch.setenv("PATH", "")
    assert "g++" in cpu_server.cpu_server_unavailable()
    monkeypatch.setattr(cpu_server, "_processor_flags", set)
    with pytest.raises(InputError, match="AVX2"):
        ensure_environment("server-cpu")
    monkeypatch.setattr(cpu_server.platform, "machine", lambda: "aarch64")
    assert "aarch64" in cpu_server.cpu_server_unavailable()


def test_patch_spares_other_links_to_the_file(tmp_path):
    (tmp_path / "shared").write_text("old")
    (tmp_path / "ours").hardlink_to(tmp_path / "shared")
    replace_once(tmp_path / "ours", "old", "new")
    assert [(tmp_path / name).read_text() for name in ("shared", "ours")] == ["old", "new"]


@pytest.mark.parametrize("name", RECIPES)
def test_every_package_is_pinned_exactly(name):
    lines = RECIPES[name].pins.read_text().splitlines()
    assert all(re.fullmatch(r"[\w.-]+==[\w.]+", line) for line in lines)
    assert "torch==2.13.0" in lines


def test_gpu_server_is_the_version_that_its_recipe_names():
    recipe = RECIPES["server-gpu"]
    assert f"vllm=={recipe.vllm_version}" in recipe.pins.read_text().split()
