"""Load what a sweep has saved, whether or not it has finished."""

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool

from fhjax.sweeps import storage
from fhjax.sweeps.scope import Overlap, Scope

if TYPE_CHECKING:
    import xarray as xr


def load(path: str | os.PathLike[str], *, partial: bool = False) -> "xr.Dataset":
    """Load a result that `sweep(..., out=path)` saved, and verify its checksum.

    Args:
        path: The sweep's output directory, or its `results.nc` file.
        partial: Whether to load the checkpoints of a sweep that is running or was killed. Its
            unfinished runs are NaN, and the variable `completed` marks the others. Short runs
            finish first, so a mean over those is biased.

    Returns:
        The dataset that `sweep` returns, in memory. Without `partial`, that of the last sweep to
        finish, even while another extends it.

    Raises:
        FileNotFoundError: If there is no result at `path`, or no sweep has finished there and
            `partial` is false.
        ValueError: If a file is damaged, or has a newer format.
    """
    if not partial:
        return _load_result(Path(path))
    if (results := _load_checkpoints(Path(path))) is not None:
        return results
    results = _load_result(Path(path))
    return _mark_completed(results, np.ones(results["diverged"].shape, bool))


def _mark_completed(results: "xr.Dataset", completed: Bool[np.ndarray, "..."]) -> "xr.Dataset":
    """A user's record or setting called `completed` is kept as `completed_`."""
    results = results.rename({"completed": "completed_"} if "completed" in results else {})
    return results.assign(completed=(results["diverged"].dims, completed))


def _load_result(path: Path) -> "xr.Dataset":
    file = path / storage.FILE_NAME if path.is_dir() else path
    if not file.exists():
        if (path / storage.PARTIAL_NAME).exists():
            raise FileNotFoundError(
                f"the sweep in {path} is unfinished: run it again to resume it, or load its "
                "finished runs with partial=True"
            )
        nested_file = min(path.glob(f"*/{storage.FILE_NAME}"), default=None)
        hint = f": pass one sweep's directory, such as {nested_file.parent}" if nested_file else ""
        raise FileNotFoundError(f"there is no result at {file}{hint}")
    return storage.read_dataset(file)


def _load_checkpoints(path: Path) -> "xr.Dataset | None":
    """Assemble the last sweep that started and did not finish, or return None if there is none."""
    from fhjax.sweeps.run_table import RunTable  # it imports xarray, which is slow

    directory = path / storage.PARTIAL_NAME
    started = _read_existing([directory / storage.STARTED_NAME])
    saved = _read_existing(storage.list_files(directory, storage.FINISHED_NAME))
    if not (candidates := started or saved):
        return None
    template = max(candidates, key=lambda x: Scope.from_attrs(x.attrs).run_count)
    attrs, table = dict(template.attrs), RunTable.create_like(template)
    attrs.pop("num_envs", None)
    # The result is read last, as a sweep saves it before it deletes the checkpoints.
    is_replaced = attrs.pop("overwrite", True)
    with contextlib.suppress(*[storage.UnreadableError] * bool(is_replaced)):
        for result in _read_existing([path / storage.FILE_NAME]):
            if not is_replaced or result.attrs.get("fingerprint") == attrs["fingerprint"]:
                saved.append(result)
    overlaps: dict[str, Overlap] = {}
    for dataset in saved:
        if (fingerprint := dataset.attrs["fingerprint"]) not in overlaps:
            overlaps[fingerprint] = Overlap(table.scope, Scope.from_attrs(dataset.attrs))
        table.import_saved_runs(dataset, overlaps[fingerprint])
    return _mark_completed(table.build_dataset(attrs), table.done.reshape(table.scope.shape))


def _read_existing(files: list[Path]) -> list["xr.Dataset"]:
    """Skip any file that does not exist, as a sweep that finishes deletes its checkpoints."""
    datasets = []
    for file in files:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            datasets.append(storage.read_dataset(file))
    return datasets
