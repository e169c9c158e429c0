"""A sweep's output directory: its result, and the checkpoints of a sweep that is unfinished.

Each save adds a file of newly finished runs to `results.partial/`, and replaces this process's file
of paused runs. Every subset of those files is consistent, so a killed sweep loses only time. A file
is deleted only once the result holds every run of the sweep that saved it.
"""

import contextlib
import re
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import jax
import numpy as np
import xarray as xr

from fhjax.execution.distributed import synchronize_processes
from fhjax.execution.packing import Packed
from fhjax.sweeps import storage
from fhjax.sweeps.identity import MismatchError, SweepIdentity
from fhjax.sweeps.run_table import RunTable
from fhjax.sweeps.scope import Overlap, Scope

_HINT = "Choose another directory, or overwrite it with overwrite=True or --overwrite"
_CHECKPOINT_NAME = re.compile(rf"{storage.FINISHED_NAME.pattern}|paused-\d+(-[0-9a-f]+)?\.nc")
_TEMPORARY_NAME = re.compile(r"writing-\d+")


class CheckpointManager:
    """Saves and restores one sweep in an output directory.

    Args:
        path: The output directory.
        identity: Identifies the saved runs that belong to this sweep.
        table: The sweep's runs.
        overwrite: Whether to replace a saved result and delete other sweeps' checkpoints.
        save_every: The minimum number of seconds between checkpoints.
    """

    def __init__(
        self,
        path: Path,
        identity: SweepIdentity,
        table: RunTable,
        overwrite: bool,
        save_every: float,
    ) -> None:
        if path.exists() and not path.is_dir():
            raise NotADirectoryError(f"{path} is a file: pass a directory for the results")
        self._identity, self._table = identity, table
        self._attrs, self._overwrite, self._save_every = identity.attrs, overwrite, save_every
        self._result, self._partial = path / storage.FILE_NAME, path / storage.PARTIAL_NAME
        self._overlaps: dict[Path, Overlap] = {}  # of the files that have been read
        self._own_files: set[Path] = set()  # that this process wrote
        self._result_version: tuple[int, int] | None = None  # when it was last read
        self._start_time = time.monotonic()
        self._next_save_time = self._start_time + save_every

    def load_result(self) -> xr.Dataset | None:
        """Import the runs of any saved result, and return this sweep's result if those are all.

        Raises:
            FileExistsError: If the saved result is damaged or another sweep's.
        """
        if self._overwrite or not self._result.exists():
            return None
        status = self._result.stat()
        if self._result_version == (version := (status.st_ino, status.st_mtime_ns)):
            return None
        self._result_version = version
        saved, overlap = self._read(self._result)
        if overlap.is_identity:
            return saved
        if not _has_saved_axes(saved, self._table.coords):
            raise FileExistsError(f"the axes of {self._result} have been edited. {_HINT}")
        self._import_runs(saved, overlap)
        if not overlap.is_subset:
            return None
        return self._table.build_dataset(self._attrs | {"versions": saved.attrs["versions"]})

    @contextlib.contextmanager
    def lock_directory(self) -> Iterator[None]:
        """Hold the lock in process 0. With `overwrite`, delete other sweeps' checkpoints."""
        with contextlib.ExitStack() as stack:
            with synchronize_processes():
                if jax.process_index() == 0:
                    stack.enter_context(self._acquire_lock())
                    for file in self._list_files(_CHECKPOINT_NAME) if self._overwrite else ():
                        if not self._is_covered(file):
                            file.unlink()
            yield

    def _acquire_lock(self) -> filelock.AcquireReturnProxy:
        storage.create_directory(directory := self._result.parent)
        try:
            return filelock.FileLock(lock_file := directory / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise BlockingIOError(
                f"another sweep is writing to {directory}: wait for it, or choose another "
                "directory. If none is running, a killed job left its lock on a file system "
                f"without flock: delete {lock_file}"
            ) from None

    def _list_files(self, name_pattern: re.Pattern[str]) -> list[Path]:
        return storage.list_files(self._partial, name_pattern)

    def _is_covered(self, file: Path) -> bool:
        """Return whether this sweep includes every run of the sweep that saved `file`."""
        if file in self._own_files:
            return True
        if file not in self._overlaps:
            with contextlib.suppress(FileExistsError):
                self._read(file)
        return file in self._overlaps and self._overlaps[file].is_superset

    def restore(self) -> dict[int, Packed]:
        """Import the checkpoints' finished runs, and return the paused runs' states by run index.

        Raises:
            FileExistsError: Unless this sweep includes every saved one, or is part of one.
        """
        paused: dict[int, Packed] = {}
        with synchronize_processes():  # no process may write until all have read
            for file in self._list_files(_CHECKPOINT_NAME):
                saved, overlap = self._read(file)
                if file.name.startswith("finished"):
                    self._import_runs(saved, overlap)
                elif self._identity.can_resume(saved):
                    self._copy_provenance(saved)
                    paused |= _unpack_states(saved, overlap)
            if not any(overlap.is_subset for overlap in self._overlaps.values()):
                for file in (file for file in self._overlaps if not self._is_covered(file)):
                    omission = self._overlaps[file].describe_omission()
                    raise FileExistsError(
                        f"{file} was made with other settings (it has {omission}, which this sweep "
                        "lacks). To extend a sweep, keep all its seeds and values. "
                        f"{self._get_hint(file)}"
                    )
            storage.create_directory(self._partial)
        self._is_saved = self._table.done.copy()
        return paused

    def _import_runs(self, saved: xr.Dataset, overlap: Overlap) -> None:
        if self._table.import_saved_runs(saved, overlap):
            self._copy_provenance(saved)

    def _copy_provenance(self, saved: xr.Dataset) -> None:
        self._identity.add_provenance(saved.attrs.get("device"), saved.attrs.get("executor"))

    @contextlib.contextmanager
    def mark_started(self) -> Iterator[None]:
        """Save a checkpoint of no runs, which tells a partial `load` what the sweep is."""
        file = self._partial / storage.STARTED_NAME
        with synchronize_processes():
            if jax.process_index() == 0:
                self._save_finished_runs(np.arange(0), file)
        try:
            yield
        except ValueError:  # the sweep is invalid, so it will not be resumed
            file.unlink(missing_ok=True)
            raise

    def save_if_due(self, export_states: Callable[[], dict[int, Packed]]) -> None:
        """Save a checkpoint if the interval has elapsed.

        The interval grows so that saving takes under 2% of the time and creates few files.
        """
        if (start := time.monotonic()) >= self._next_save_time:
            self.save_progress(export_states())
            end = time.monotonic()
            interval = max(self._save_every, 50 * (end - start), (end - self._start_time) / 100)
            self._next_save_time = end + interval * (self._save_every > 0)

    def save_progress(self, states: dict[int, Packed]) -> None:
        """Save the runs that finished since the last checkpoint, and the paused runs' `states`."""
        if len(runs := np.flatnonzero(self._table.done & ~self._is_saved)):
            self._save_finished_runs(runs, self._partial / f"finished-{uuid.uuid4().hex}.nc")
            self._is_saved[runs] = True
        if states:
            name = f"paused-{jax.process_index()}-{self._attrs['fingerprint'][:16]}.nc"
            self._save(_pack_states(states), self._partial / name)

    def save_result(self, results: xr.Dataset) -> None:
        """Save the result, and only then delete the checkpoints that it covers.

        If it lacks some run of the saved result, which then stays, save its runs as a checkpoint.
        """
        with synchronize_processes():
            if jax.process_index() != 0:
                return
            obsolete = [*self._list_files(_TEMPORARY_NAME), self._partial / storage.STARTED_NAME]
            if self._result in self._overlaps and not self._is_covered(self._result):
                self.save_progress({})
            else:
                self._save(results, self._result)
                obsolete += filter(self._is_covered, self._list_files(_CHECKPOINT_NAME))
            for file in obsolete:
                file.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # it contains other files
                self._partial.rmdir()

    def _save_finished_runs(self, runs: np.ndarray, file: Path) -> None:
        attrs = {"num_envs": self._table.num_envs, "overwrite": int(self._overwrite)}
        self._save(self._table.export_runs(runs).assign_attrs(attrs), file)

    def _save(self, dataset: xr.Dataset, file: Path) -> None:
        temporary_file = self._partial / f"writing-{jax.process_index()}"
        storage.save(dataset.assign_attrs(self._attrs), file, temporary_file)
        self._own_files.add(file)

    def _read(self, file: Path) -> tuple[xr.Dataset, Overlap]:
        """Read and compare a file. Raise FileExistsError if it is damaged or another sweep's."""
        try:
            dataset = storage.read_dataset(file)
        except storage.UnreadableError as error:
            hint = _HINT if file == self._result else "Delete that file to recompute only its runs"
            raise FileExistsError(f"{error}. {hint}") from error
        if "fingerprint" not in dataset.attrs:
            raise FileExistsError(f"{file} was not saved by a sweep. {_HINT}")
        try:
            self._overlaps[file] = self._identity.compare(dataset)
        except MismatchError as error:
            hint = self._get_hint(file)
            raise FileExistsError(
                f"{file} was made with other settings ({error}). {hint}"
            ) from None
        return dataset, self._overlaps[file]

    def _get_hint(self, file: Path) -> str:
        if file != self._result and self._result in self._overlaps:
            return f"Delete {self._partial} to discard the unfinished sweep and extend the result"
        return _HINT


def _has_saved_axes(results: xr.Dataset, coords: dict[str, np.ndarray]) -> bool:
    """Return whether no user has edited the axes. `coords` has the expected record times."""
    scope = Scope.from_attrs(results.attrs)
    axes = scope.labels.axes | {"seed": scope.seeds.tolist()}
    axes |= {name: coords[name].tolist() for name in coords.keys() & {"step", "episode"}}
    return results["diverged"].dims == scope.dims and all(
        xr.Variable(name, labels).equals(results.variables.get(name))
        for name, labels in axes.items()
    )


def _pack_states(states: dict[int, Packed]) -> xr.Dataset:
    """Concatenate the runs' vectors of each dtype, whose lengths differ between branches."""
    variables = {}
    for name in next(iter(states.values())):
        vectors = [state[name] for state in states.values()]
        variables[name] = f"{name}_byte", np.concatenate(vectors).view(np.uint8)
        variables[f"{name}_length"] = "run", np.array(list(map(len, vectors)))
    return xr.Dataset(variables, {"run": list(states)})


def _unpack_states(saved: xr.Dataset, overlap: Overlap) -> dict[int, Packed]:
    vectors = {
        name: np.split(saved[name].values.view(name), saved[f"{name}_length"].values.cumsum())
        for name in map(str, saved)
        if not name.endswith("_length")
    }
    pairs = zip(*overlap.find_runs(saved["run"].values), strict=True)
    return {int(run): {name: x[row] for name, x in vectors.items()} for run, row in pairs}
