"""The disk cache, and the commands that show and clear it."""

import os
import shutil
import stat
import textwrap
from pathlib import Path

import numba
import pytest

import nbdiff as nd
from nbdiff.runtime import cache
from support.processes import finish, posix_only, run_script, start, written

SCRIPT = "print(nd.square(nd.asarray([3.0])).item())"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NBDIFF_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_warned", False)
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    path = tmp_path_factory.mktemp("filled")
    assert run_script(SCRIPT, NBDIFF_CACHE_DIR=path) == "9.0\n"
    return path


@pytest.fixture
def warm(folder, filled):
    return shutil.copytree(filled, folder)


def test_damaged_entries_are_rebuilt(warm):
    paths = sorted(warm.iterdir())
    damages = [
        lambda b: b[: len(b) // 2],
        lambda b: b[:-9] + bytes([b[-9] ^ 1]) + b[-8:],
        lambda b: b"",
        lambda b: b[::-1],
    ]
    for position, path in enumerate(paths):
        path.write_bytes(damages[position % len(damages)](path.read_bytes()))
    damaged = written(warm)
    assert run_script(SCRIPT, PYTHONWARNINGS="error") == "9.0\n"
    assert sorted(warm.iterdir()) == paths and not damaged & written(warm)


def test_an_entry_under_another_name_is_not_used(folder):
    cache.fetch(cache.digest(1), lambda: b"one")
    next(folder.iterdir()).rename(folder / (cache.digest(2) + cache.SUFFIX))
    assert cache.fetch(cache.digest(2), lambda: b"two") == b"two"


def test_an_unwritable_folder_warns_once_and_computes(tmp_path):
    (tmp_path / "file").touch()  # no folder can be made below a file, whoever the user is
    script = f"""
        import warnings
        with warnings.catch_warnings(record=True, action="always") as seen:
            {SCRIPT}
        print(len(seen), "NBDIFF_CACHE_DIR" in str(seen[0].message))
    """
    assert run_script(script, NBDIFF_CACHE_DIR=tmp_path / "file" / "cache") == "9.0\n1 True\n"


@posix_only
def test_a_full_disk_warns_once_and_leaves_no_partial_entry(folder):
    script = f"""
        import resource, warnings
        resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))  # each write now fails part of the way through
        with warnings.catch_warnings(record=True, action="always") as seen:
            {SCRIPT}
        print(len(seen))
    """
    assert run_script(script, PYTHONDONTWRITEBYTECODE=1) == "9.0\n1\n" and not written(folder)


def test_an_edited_kernel_runs_and_nothing_is_written_into_the_install(warm, tmp_path):
    package = shutil.copytree(Path(nd.__file__).parent, tmp_path / "site" / "nbdiff")
    edit = """
        with open(nd.__path__[0] + "/kernels/arithmetic.py", "r+") as file:
            before, after = file.read().split("def square(")
            file.seek(0)
            file.write(before + "def square(" + after.replace("x * x", "x + x", 1))
    """
    files, options = set(package.rglob("*")), dict(PYTHONPATH=package.parent, PYTHONDONTWRITEBYTECODE=1)
    # The process that was running during the edit must not store its old code as the new.
    assert run_script(textwrap.dedent(edit) + SCRIPT, **options) == "9.0\n"
    assert run_script(SCRIPT, **options) == "6.0\n"
    assert set(package.rglob("*")) == files


@pytest.mark.parametrize(
    "change, environment",
    [
        ("import numba; numba.__version__ += '.1'", {}),
        ("", {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}),
        ("", {"NUMBA_BOUNDSCHECK": 1}),
    ],
    ids=["numba", "cpu", "flags"],
)
def test_another_numba_cpu_or_flag_shares_no_entry(warm, change, environment):
    if "NUMBA_CPU_NAME" in environment and numba.config.CPU_NAME == "generic":
        pytest.skip("the CPU is generic already")
    count = len(written(warm))
    assert run_script(f"{change}\n{SCRIPT}", **environment) == "9.0\n"
    assert len(written(warm)) == 2 * count


@posix_only
def test_the_folder_is_private(folder):
    cache.fetch(cache.digest(), lambda: b"code")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700, 0o600]


@posix_only
def test_an_entry_that_others_could_write_is_not_used(folder):
    cache.fetch(cache.digest(), lambda: b"planted")
    next(folder.iterdir()).chmod(0o666)
    assert cache.fetch(cache.digest(), lambda: b"ours") == cache.fetch(cache.digest(), lambda: b"again") == b"ours"


def test_the_size_is_bounded_and_the_oldest_entries_go(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 5500)
    keys = [f"{number:040x}" for number in range(20)]  # a write of such a key trims
    for age, key in enumerate(keys):
        cache.fetch(key, lambda: bytes(1000))
        os.utime(folder / (key + cache.SUFFIX), (age, age))
    assert sorted(path.stem for path in folder.iterdir()) == keys[-5:]


def test_info_describes_the_installation(warm):
    shown = finish(start("-m", "nbdiff", "info", NUMBA_NUM_THREADS=3))
    rows = {line[:10].strip(): line[10:] for line in shown.splitlines()}
    assert (rows["nbdiff"], rows["numba"], rows["threads"]) == (nd.__version__, numba.__version__, "3")
    assert rows["cache"].startswith(f"{warm}: {len(written(warm))} entries") and "features" in rows


def test_clear_cache_removes_only_our_files(warm):
    ours, others = len(written(warm)), {warm / name for name in ("notes.txt", "thesis.nbdiff", "0" * 40)}
    for path in others:
        path.touch()
    assert f"Removed {ours} entries" in finish(start("-m", "nbdiff", "clear-cache"))
    assert set(warm.iterdir()) == others


def test_numba_switched_off_is_named():
    script = f"import pytest\nwith pytest.raises(RuntimeError, match='NUMBA_DISABLE_JIT'): {SCRIPT}"
    assert run_script(script, NUMBA_DISABLE_JIT=1) == ""


def test_a_users_module_with_a_standard_name_is_not_taken_for_pythons(tmp_path):
    script = f"""
        sys.path.insert(0, {str(tmp_path)!r})
        import wave
        scaled = nd.jit(wave.scaled)
        scaled(1.0)
        wave.gain = 5.0
        print(nd.grad(wave.energy)(3.0), scaled(1.0))
    """
    module = "import numba\ngain = 1.0\nscaled = lambda x: gain * x\nenergy = numba.njit(lambda x: {})"
    for formula, expected in ("x * x", "6.0 5.0\n"), ("x * x * x", "27.0 5.0\n"):
        (tmp_path / "wave.py").write_text(module.format(formula))
        assert run_script(script) == expected
