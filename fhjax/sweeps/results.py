"""Collect the reports of a program's runs in a table."""

import math
from typing import Any

import numpy as np
from jaxtyping import Int

from fhjax._core.validation import check_fits_in_memory
from fhjax.execution.program import Program, Report
from fhjax.loop.budget import Budget
from fhjax.sweeps.plan import Plan
from fhjax.sweeps.run_table import RunTable
from fhjax.sweeps.scope import Scope

_FINAL_DIMS = {"horizon_error": ("h",), "final_weights": ("weight",), "final_steps": ()}


def check_result_fits(num_bytes: int) -> None:
    """Raise ValueError if a result of `num_bytes` exceeds the available memory."""
    hint = "use fewer seeds or settings, or record less often with record_every"
    check_fits_in_memory("the result", num_bytes, hint)


class ResultBuilder(RunTable):
    """A table with room for every branch's outputs, which is filled in as the runs finish.

    An output that a branch lacks, or that is smaller than another branch's, is padded with NaN.

    Raises:
        ValueError: If a record has a setting's name or a varying rank, or memory is insufficient.
    """

    def __init__(self, program: Program, plan: Plan, scope: Scope, budget: Budget) -> None:
        self._layouts = [branch.output_shapes for branch in program.branches]
        self._budget, self._branch_indices = budget, plan.branch_indices
        shapes: dict[str, tuple[int, ...]] = {}
        for name, shape in (item for layout in self._layouts for item in layout.items()):
            if len(shapes.setdefault(name, shape)) != len(shape):
                raise ValueError(f"the record {name!r} must have as many axes at every setting")
            shapes[name] = tuple(map(max, zip(shapes[name], shape, strict=True)))
        self._horizons = {
            branch: np.array(horizons)
            for branch, horizons in zip(plan.branch_indices, plan.horizons, strict=True)
            if "horizon_error" in self._layouts[branch]
        }
        coords: dict[str, np.ndarray] = {budget.unit: budget.record_times}
        if self._horizons:
            coords["h"] = np.unique(np.concatenate(list(self._horizons.values())))
            shapes["horizon_error"] = coords["h"].shape
        count = scope.run_count
        check_result_fits(count * sum(map(math.prod, shapes.values())) * program.dtype.itemsize)
        outputs = {}
        for name, shape in sorted(shapes.items()):
            values = np.empty((count, *shape), program.dtype)
            if any(layout.get(name) != shape for layout in self._layouts):
                values.fill(np.nan)
            outputs[name] = _get_dims(name, len(shape), budget), values
        outputs["diverged"] = (), np.zeros(count, bool)
        super().__init__(scope, outputs, coords, plan.num_envs)
        for name in shapes.keys() & self._labels.keys():
            raise ValueError(f"{name!r} names both a setting and a record: rename one")

    def add(self, runs: Int[np.ndarray, " n"], report: Report) -> None:
        """Store the outputs of finished `runs`, or raise ValueError if one stopped on an error."""
        if not len(runs):
            return
        seed_count = len(self.scope.seeds)
        branch = self._branch_indices[runs[0] // seed_count]
        for i in np.flatnonzero((report.stalled != 0) & ~report.diverged):
            message = self._budget.format_stall_error(int(report.stalled[i]))
            raise ValueError(message + self.scope.labels.format_suffix(runs[i] // seed_count))
        is_range = (np.diff(runs) == 1).all()  # a slice is copied as one block
        rows = slice(runs[0], runs[-1] + 1) if is_range else runs
        for name, shape in self._layouts[branch].items():
            index: Any = rows, *map(slice, shape)
            if name == "horizon_error":
                index = np.ix_(runs, np.searchsorted(self.coords["h"], self._horizons[branch]))
            values, buffer = report.outputs[name], self._outputs[name]
            is_complete = is_range and (values.shape, values.dtype) == (buffer.shape, buffer.dtype)
            if is_complete and values.flags.writeable:
                self._outputs[name] = values
            else:
                buffer[index] = values
        self._outputs["diverged"][rows], self.done[rows] = report.diverged, True


def _get_dims(name: str, rank: int, budget: Budget) -> tuple[str, ...]:
    """Return the dimension names of one run's output `name`."""
    extra_dims = (f"{name}_dim_{i}" for i in range(rank - 1))
    return _FINAL_DIMS.get(name, (budget.unit, *extra_dims)[:rank])
