"""Sweeps that are killed, interrupted, or unable to write."""

import contextlib
import itertools
import multiprocessing
import os
import resource
import signal
import stat
import tempfile
import threading
from pathlib import Path

import filelock
import jax
import numpy as np
import pytest
import xarray as xr

import fhjax as fh
from fhjax.execution import scheduler
from fhjax.execution.sequential_executor import SequentialExecutor
from fhjax.execution.vmap_executor import VmapExecutor
from fhjax.sweeps import storage
from tests.support.helpers import MAZE, limit_calls, sweep

PROCESS_CONTEXT = multiprocessing.get_context("forkserver")
PROCESS_CONTEXT.set_forkserver_preload(
    ["h5netcdf", "pytest", "scipy.stats", "fhjax.sweeps.sweep", "fhjax.sweeps.checkpoint"]
)


def create_trial(step_size):
    learner = fh.fh_sarsa(fh.tabular(34, 4), horizon=7, n=3, step_size=step_size)
    return fh.Trial(MAZE, learner, fh.epsilon_greedy(0.1))


def run_sweep(out=None, executor="sequential", step_sizes=(0.1, 0.3), **options):
    """Sweep with executor calls so short that every run is paused and saved many times."""
    options = {"seeds": 7, "steps": 300_000, "keep_params": True, "save_every": 0} | options
    with pytest.MonkeyPatch.context() as patch:
        limit_calls(patch, 3)
        patch.setattr("joblib.cpu_count", lambda: 2)
        for executor_class in (SequentialExecutor, VmapExecutor):
            patch.setattr(executor_class, "call_seconds", 1e-3)
        patch.setattr(scheduler, "_MIN_STEPS", 2**13)  # or a busy machine saves every few steps
        return sweep(create_trial, {"step_size": step_sizes}, out=out, executor=executor, **options)


def is_regular_file(descriptor):
    return stat.S_ISREG(os.fstat(descriptor).st_mode)


@contextlib.contextmanager
def intercept_save(save_number, action, is_counted=lambda: True):
    """Call `action` between write and rename in that save, of those during which `is_counted()`."""
    sync, save_numbers = os.fsync, itertools.count(1)

    def sync_with_action(descriptor):
        if is_regular_file(descriptor) and is_counted() and next(save_numbers) == save_number:
            action(descriptor)
        sync(descriptor)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", sync_with_action)
        yield


@pytest.fixture(autouse=True)
def enable_sigint():
    """A shell starts its background jobs with the signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def send_sigint(_):
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def interrupt_sweep(out, save_number=30, **options):
    with intercept_save(save_number, send_sigint), pytest.raises(KeyboardInterrupt):
        run_sweep(out, **options)


def read_saved_files(out):
    return {file.name: file.read_bytes() for file in Path(out).rglob("*.nc")}


@pytest.fixture(scope="module")
def expected_results():
    return run_sweep()


def sweep_until_killed(out, cache_directory, save_number, delay, options):
    def kill(descriptor):
        if delay is None:
            os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_compilation_cache_dir", str(cache_directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    with intercept_save(save_number, kill):
        run_sweep(out, steps=2_000_000, **options)


@pytest.mark.slow
def test_the_result_is_bit_identical_after_twenty_kills_and_two_extensions(tmp_path):
    rng, out = np.random.default_rng(0), tmp_path / "out"
    for kill_index in range(20):
        timing = rng.integers(2, 12), rng.uniform(0, 0.1) if kill_index % 2 else None
        options = [{"step_sizes": [0.3], "seeds": 5}, {"seeds": 5}, {}][kill_index // 7]
        child = PROCESS_CONTEXT.Process(
            target=sweep_until_killed, args=(out, tmp_path / "xla", *timing, options)
        )
        child.start()
        child.join()
        assert child.exitcode == -signal.SIGKILL
    assert any(name.startswith("paused") for name in read_saved_files(out))
    resumed = run_sweep(out, steps=2_000_000, save_every=5)
    xr.testing.assert_identical(resumed, run_sweep(steps=2_000_000))
    assert set(read_saved_files(out)) == {"results.nc"}


@pytest.mark.parametrize("executor", ["sequential", pytest.param("vmap", marks=pytest.mark.slow)])
def test_finished_runs_are_not_recomputed_after_sigint(tmp_path, executor):
    def list_finished_files():
        return sorted(tmp_path.rglob("finished*.nc"))

    options = {"executor": executor, "steps": 30_000 if executor == "vmap" else 300_000}
    with intercept_save(1, send_sigint, list_finished_files), pytest.raises(KeyboardInterrupt):
        run_sweep(tmp_path, **options)
    with pytest.raises(FileNotFoundError, match="unfinished"):
        fh.load(tmp_path)
    # A sentinel in a checkpoint reaches the result only if that run is not recomputed.
    expected = run_sweep(save_every=5, **options)
    for file in list_finished_files():
        checkpoint = xr.load_dataset(file)
        checkpoint["final_steps"][:] = -1
        expected["final_steps"].values.flat[checkpoint["run"].values] = -1
        storage.save(checkpoint, file, tmp_path / "temporary")
    assert 0 < (expected["final_steps"] == -1).sum() < expected["final_steps"].size
    xr.testing.assert_identical(run_sweep(tmp_path, save_every=5, **options), expected)


def test_a_paused_run_resumes_from_its_saved_state(tmp_path):
    """There is one save after each executor call, so the number of saves measures the work."""

    def count_saves(out):
        calls = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "fsync", lambda descriptor: calls.append(is_regular_file(descriptor)))
            run_sweep(out, seeds=1, steps=1000)
        return sum(calls)

    with pytest.MonkeyPatch.context() as patch:
        limit_calls(patch, 3, step_count=100)
        interrupt_sweep(tmp_path / "resumed", save_number=12, seeds=1, steps=1000)
        assert count_saves(tmp_path / "resumed") <= count_saves(tmp_path / "new") - 10


def test_changed_settings_and_damaged_checkpoints_are_rejected(tmp_path, expected_results):
    interrupt_sweep(tmp_path)
    before = read_saved_files(tmp_path)
    with pytest.raises(FileExistsError, match="base_seed was 0, is now 1"):
        run_sweep(tmp_path, base_seed=1)
    assert read_saved_files(tmp_path) == before

    file = next(tmp_path.rglob("paused*.nc"))
    content = bytearray(file.read_bytes())
    content[content.index(xr.load_dataset(file)["float64"].values[:256].tobytes()) + 99] ^= 1
    file.write_bytes(content)
    with pytest.raises(FileExistsError, match=f"{file.name} is damaged.*Delete that file"):
        run_sweep(tmp_path)
    file.unlink()
    xr.testing.assert_identical(run_sweep(tmp_path, save_every=5), expected_results)


def test_a_failed_write_keeps_existing_checkpoints(tmp_path, expected_results):
    interrupt_sweep(tmp_path)
    before, limits = read_saved_files(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cannot save .* Previously saved files are intact"):
            run_sweep(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_saved_files(tmp_path) == before
    xr.testing.assert_identical(run_sweep(tmp_path, save_every=5), expected_results)


@contextlib.contextmanager
def make_read_only(directory):
    paths, user = [directory, *directory.rglob("*")], os.geteuid()
    for path in paths:
        path.chmod(0o555)
    os.seteuid(user or 65534)  # root may write anywhere
    try:
        yield
    finally:
        os.seteuid(user)
        for path in paths:
            path.chmod(0o755)


def test_a_read_only_directory_is_unchanged_and_returns_its_result(expected_results):
    with tempfile.TemporaryDirectory() as name:  # only its owner may enter tmp_path
        interrupt_sweep(out := Path(name))
        before = read_saved_files(out)
        with make_read_only(out), pytest.raises(PermissionError):
            run_sweep(out)
        assert read_saved_files(out) == before
        run_sweep(out, save_every=5)
        with make_read_only(out):
            reloaded = run_sweep(out)
    xr.testing.assert_identical(reloaded, expected_results)


def test_a_locked_directory_is_rejected(tmp_path):
    with filelock.FileLock(tmp_path / ".lock"):
        assert_locked(tmp_path)


def assert_locked(out):
    with pytest.raises(BlockingIOError, match="another sweep is writing"):
        run_sweep(out, overwrite=True, seeds=2)


@pytest.mark.slow
def test_a_second_process_cannot_write_to_a_running_sweeps_directory(tmp_path, expected_results):
    child = PROCESS_CONTEXT.Process(target=assert_locked, args=(tmp_path,))
    with intercept_save(3, lambda _: (child.start(), child.join())):
        results = run_sweep(tmp_path)
    assert child.exitcode == 0
    xr.testing.assert_identical(fh.load(tmp_path), results)
    xr.testing.assert_identical(results, expected_results)
