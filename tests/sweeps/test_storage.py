import errno
import json
import os
import re
import shutil
from pathlib import Path

import filelock
import jax
import numpy as np
import pytest
import xarray as xr

import fhjax as fh
from fhjax.sweeps import storage
from fhjax.sweeps.checkpoint import CheckpointManager
from tests.support.helpers import make_walk_trial, sweep

DATA_DIRECTORY = Path(__file__).parents[1] / "data"


def save_sweep(output_directory, trial=make_walk_trial, **options):
    return sweep(
        trial, {"step_size": [0.1, 0.2]}, seeds=2, episodes=3, out=output_directory, **options
    )


def test_a_saved_result_round_trips_through_load_and_xarray(tmp_path):
    results = save_sweep(tmp_path)
    xr.testing.assert_identical(fh.load(tmp_path), results)
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "results.nc"), results)
    xr.testing.assert_identical(save_sweep(tmp_path), results)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"base_seed": 1}, "base_seed was 0, is now 1"),
        ({"trial": lambda step_size: make_walk_trial(3, step_size, 0.5)}, "discount was 1.0"),
        ({"record": {"steps": lambda params: params.steps}}, "functions differ"),
    ],
)
def test_a_result_with_other_settings_requires_overwrite(tmp_path, changes, cause):
    first = save_sweep(tmp_path)
    with pytest.raises(FileExistsError, match=cause):
        save_sweep(tmp_path, **changes)
    xr.testing.assert_identical(fh.load(tmp_path), first)
    second = save_sweep(tmp_path, overwrite=True, **changes)
    xr.testing.assert_identical(fh.load(tmp_path), second)


def test_a_damaged_result_is_rejected_by_load_and_sweep(tmp_path):
    (tmp_path / "results.nc").write_text("half a file")
    with pytest.raises(ValueError, match="damaged"):
        fh.load(tmp_path)
    with pytest.raises(FileExistsError, match="damaged"):
        save_sweep(tmp_path)


def test_a_later_format_is_rejected(tmp_path):
    save_sweep(tmp_path).assign_attrs(format_version=99).to_netcdf(tmp_path / "later.nc")
    with pytest.raises(ValueError, match="needs a newer fhjax"):
        fh.load(tmp_path / "later.nc")


def test_format_1_loads_unchanged():
    """The file and its contents as text were written together, and are never regenerated."""
    expected = xr.Dataset.from_dict(json.loads((DATA_DIRECTORY / "format_1.json").read_text()))
    loaded = fh.load(DATA_DIRECTORY / "format_1.nc")
    xr.testing.assert_identical(loaded, expected)
    assert loaded["diverged"].dtype == np.bool


def write_with_bit_flip(file, content, index, bit=0):
    damaged = bytearray(content)
    damaged[index] ^= 1 << bit
    file.write_bytes(damaged)


@pytest.mark.parametrize("name", ["results.nc", "agent.nc"])
def test_a_bit_flip_at_any_offset_is_rejected(tmp_path, name):
    save_sweep(tmp_path)
    fh.save_params(make_walk_trial().learner.init(jax.random.key(0), 0), tmp_path / "agent.nc")
    content, rng = (file := tmp_path / name).read_bytes(), np.random.default_rng(0)
    for index in (*range(-100, 100), *rng.integers(len(content), size=300)):
        write_with_bit_flip(file, content, index, rng.integers(8).item())
        with pytest.raises(ValueError, match=r"damaged.*SHA-256"):
            fh.load(file)


def test_a_zeroed_or_missing_tail_is_rejected(tmp_path):
    save_sweep(tmp_path)
    content = (file := tmp_path / "results.nc").read_bytes()
    for damaged in (content[:-512] + bytes(512), content[:-512], b""):
        file.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            fh.load(file)


# In a B-tree node: the entry count, the first chunk's filter mask, and its offset on axis 0.
@pytest.mark.parametrize("field_offset", [6, 28, 33])
def test_a_damaged_chunk_index_is_rejected_without_the_trailer(tmp_path, field_offset):
    save_sweep(tmp_path)
    content = (file := tmp_path / "results.nc").read_bytes().rpartition(b"\nfhjax sha256")[0]
    file.write_bytes(content)
    assert fh.load(file).sizes["seed"] == 2
    for node in re.finditer(b"TREE", content):
        write_with_bit_flip(file, content, node.start() + field_offset)
        with pytest.raises(ValueError, match="damaged"):
            fh.load(file)


@pytest.mark.parametrize("text", [b"fhtd\0", b'fhtd"', b"0.2]", b": [0.1"])
def test_damaged_labels_or_settings_are_rejected_without_the_trailer(tmp_path, text):
    content = (DATA_DIRECTORY / "format_1.nc").read_bytes()
    write_with_bit_flip(tmp_path / "results.nc", content, content.index(text))
    with pytest.raises(ValueError, match="damaged"):
        fh.load(tmp_path)


def test_a_result_edited_with_xarray_opens(tmp_path):
    save_sweep(tmp_path)
    edited = fh.load(tmp_path).isel(seed=[1]).assign_coords(step_size=["low", "high"])
    edited["value_error"] *= 2
    edited.to_netcdf(tmp_path / "edited.nc")
    xr.testing.assert_identical(fh.load(tmp_path / "edited.nc"), edited)
    xr.Dataset({"score": 3.0}).to_netcdf(tmp_path / "results.nc", mode="a")
    assert fh.load(tmp_path)["score"] == 3


def save_until_last_checkpoint(output_directory, **options):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CheckpointManager, "save_result", interrupt)
        with pytest.raises(KeyboardInterrupt):
            save_sweep(output_directory, save_every=0, **options)
    return list(output_directory.glob("results.partial/finished-*.nc"))


@pytest.mark.parametrize("base_seed", [0, 1])
def test_returning_a_result_keeps_the_checkpoints_of_an_overwrite(tmp_path, base_seed):
    expected = save_sweep(tmp_path)
    checkpoints = save_until_last_checkpoint(tmp_path, overwrite=True, base_seed=base_seed)
    xr.testing.assert_identical(save_sweep(tmp_path), expected)
    assert checkpoints
    assert all(file.exists() for file in checkpoints)


@pytest.mark.parametrize("options", [{}, {"overwrite": True, "base_seed": 1}])
def test_unknown_files_among_the_checkpoints_are_kept(tmp_path, options):
    checkpoint = save_until_last_checkpoint(tmp_path)[0]
    directory = checkpoint.parent
    shutil.copy(checkpoint, directory / "finished-backup.nc")
    (directory / "notes.nc").write_text("not NetCDF")
    (directory / "logs").mkdir()
    (directory / "writing-3").write_text("the temporary file of a killed process")
    save_sweep(tmp_path, **options)
    assert {path.name for path in directory.iterdir()} == {"finished-backup.nc", "notes.nc", "logs"}


def test_a_rename_is_synced_before_checkpoints_are_deleted(tmp_path, monkeypatch):
    output_directory, events = tmp_path / "new", []

    def record_sync(descriptor):
        names = {path.name for path in output_directory.iterdir()}
        events.append((os.fstat(descriptor).st_ino, names - {".lock"}))

    monkeypatch.setattr(os, "fsync", record_sync)
    save_sweep(output_directory)
    assert events[0][0] == tmp_path.stat().st_ino
    assert events[-1] == (output_directory.stat().st_ino, {"results.nc", "results.partial"})


def test_only_an_unsupported_directory_sync_is_ignored(tmp_path, monkeypatch):
    error_numbers = [errno.EIO, errno.EINVAL]

    def fail_sync(_):
        raise OSError(error_numbers.pop(), "sync failed")

    monkeypatch.setattr(os, "fsync", fail_sync)
    storage.sync_directory(tmp_path)
    with pytest.raises(OSError, match="sync failed"):
        storage.sync_directory(tmp_path)


def test_a_stale_lock_error_names_the_file_to_delete(tmp_path, monkeypatch):
    monkeypatch.setattr(filelock, "FileLock", filelock.SoftFileLock)  # as without flock
    (lock_file := tmp_path / ".lock").write_text("4242\nanother-node\n")
    with pytest.raises(BlockingIOError, match=re.escape(f"delete {lock_file}")):
        save_sweep(tmp_path)
    lock_file.unlink()
    save_sweep(tmp_path)
