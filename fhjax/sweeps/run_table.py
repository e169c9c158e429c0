"""The outputs of a sweep's runs by run index, and their conversion to and from datasets."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import xarray as xr
from jaxtyping import Int

from fhjax.sweeps.scope import Overlap, Scope


class RunTable:
    """Preallocated outputs for all runs of a scope.

    Args:
        scope: The runs.
        outputs: By name, the dimensions of one run's output, and an array with a row for each run.
        coords: The coordinates of those dimensions.
        num_envs: The number of environments at each point, which statistics need if it varies.

    Attributes:
        done: Whether each run's outputs are stored.
    """

    def __init__(
        self,
        scope: Scope,
        outputs: dict[str, tuple[tuple[str, ...], np.ndarray]],
        coords: dict[str, np.ndarray],
        num_envs: list[int],
    ) -> None:
        self.scope, self.num_envs, self.coords = scope, num_envs, coords
        self._dims = {name: dims for name, (dims, _) in outputs.items()}
        self._outputs = {name: values for name, (_, values) in outputs.items()}
        self._labels = scope.labels.build_coords()
        self.done = np.zeros(scope.run_count, bool)

    @classmethod
    def create_like(cls, checkpoint: xr.Dataset) -> Self:
        """Return a table for the sweep that saved `checkpoint`, with every output NaN or false."""
        scope, outputs = Scope.from_attrs(checkpoint.attrs), {}
        for name, x in checkpoint.items():
            fill_value = False if x.dtype == bool else np.nan
            values = np.full((scope.run_count, *x.shape[1:]), fill_value, x.dtype)
            outputs[str(name)] = tuple(map(str, x.dims[1:])), values
        coords = {str(n): x.values for n, x in checkpoint.coords.items() if "run" not in x.dims}
        return cls(scope, outputs, coords, np.ravel(checkpoint.attrs.get("num_envs", 1)).tolist())

    def export_runs(self, runs: Int[np.ndarray, " n"]) -> xr.Dataset:
        """Return `runs` along the dimension `run`, each labelled with its settings and seed."""
        indices = dict(zip(self.scope.dims, np.unravel_index(runs, self.scope.shape), strict=True))
        labels = {n: ("run", x[indices[dim]], attrs) for n, (dim, x, attrs) in self._labels.items()}
        seeds = "run", self.scope.seeds[indices["seed"]]
        variables = {n: (("run", *self._dims[n]), x[runs]) for n, x in self._outputs.items()}
        return xr.Dataset(variables, {**self.coords, **labels, "seed": seeds, "run": runs})

    def import_runs(self, exported: Mapping[str, np.ndarray]) -> None:
        """Store the arrays of runs that another process exported from its table of this scope."""
        for name, values in self._outputs.items():
            values[exported["run"]] = exported[name]
        self.done[exported["run"]] = True

    def import_saved_runs(self, saved: xr.Dataset, overlap: Overlap) -> int:
        """Store the requested runs of a result or a checkpoint, and return their number.

        Its sweep may have had other settings beside them, so outputs are padded or cropped.
        """
        runs, rows = overlap.find_runs(saved["run"].values if "run" in saved.dims else None)
        if "h" in saved.dims and "h" in self.coords:
            saved = saved.reindex(h=self.coords["h"], copy=False)
        flags = saved["diverged"]
        for name, buffer in self._outputs.items():
            shape = saved[name].shape[flags.ndim :] if name in saved else None
            if shape != buffer.shape[1:]:
                buffer[runs] = np.nan
            if shape is not None and len(shape) == buffer.ndim - 1:
                common: Any = [slice(length) for length in map(min, buffer.shape[1:], shape)]
                values = saved[name].values.reshape(flags.size, *shape)
                buffer[runs, *common] = values[rows, *common]
        self.done[runs] = True
        return len(runs)

    def build_dataset(self, attrs: dict[str, Any]) -> xr.Dataset:
        """Return all runs, with a dimension for each axis and one for `seed`."""
        dims, shape = self.scope.dims, self.scope.shape
        variables = {
            name: ((*dims, *self._dims[name]), values.reshape(*shape, *values.shape[1:]))
            for name, values in self._outputs.items()
        }
        coords: dict[str, Any] = {**self._labels, "seed": self.scope.seeds, **self.coords}
        if len(set(self.num_envs)) > 1 and "num_envs" not in {*coords, *variables}:
            coords["num_envs"] = dims[:-1], np.reshape(self.num_envs, shape[:-1])
        elif self.scope.labels.configs and "num_envs" in self._labels:
            dim, given, label_attrs = self._labels["num_envs"]
            if given.dtype.kind == "f":  # statistics also need it where it is omitted
                counts = np.where(np.isnan(given), self.num_envs, given)
                coords["num_envs"] = dim, counts, label_attrs
        return xr.Dataset(variables, coords, attrs)
