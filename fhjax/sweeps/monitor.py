"""Execute a sweep's pending runs, and report them to a bar, a callback and checkpoints."""

from collections.abc import Callable

import numpy as np
import xarray as xr
from jaxtyping import Bool, Int
from tqdm import tqdm

from fhjax.execution.program import Report
from fhjax.execution.scheduler import Scheduler
from fhjax.sweeps.checkpoint import CheckpointManager
from fhjax.sweeps.results import ResultBuilder

type Callback = Callable[[xr.Dataset], object]

_BAR_FORMAT = "{desc}{percentage:3.0f}%|{bar}| [{elapsed}<{remaining}{postfix}]"


def create_progress_bar(is_visible: bool) -> tqdm:
    """Return a bar that starts in the state "compiling", which includes building the trials."""
    options = {"bar_format": _BAR_FORMAT, "leave": False, "smoothing": 0}
    return tqdm(desc="compiling ", total=1, disable=not is_visible, **options)


class Monitor:
    """Runs a scheduler. Its workers store the runs, and the calling thread reports them.

    Args:
        scheduler: Has this process's pending runs.
        builder: Receives them.
        checkpoints: Saves them periodically, on Ctrl-C and if `callback` raises.
        bar: From `create_progress_bar`.
        callback: Called with each batch of finished runs.
        is_local: Whether each run belongs to this process.
        run_length: The steps or episodes of a run.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        builder: ResultBuilder,
        checkpoints: CheckpointManager | None,
        bar: tqdm,
        callback: Callback | None,
        is_local: Bool[np.ndarray, " runs"],
        run_length: int,
    ) -> None:
        self._scheduler, self._builder, self._checkpoints = scheduler, builder, checkpoints
        self._bar, self._callback, self._run_length = bar, callback, run_length
        self._unreported: list[Int[np.ndarray, " n"]] = []
        self._callback_failed = False
        self._shown: tuple[object, ...] = ()
        bar.total = int(np.count_nonzero(is_local))
        self._finished_count = bar.total - scheduler.waiting_count
        bar.initial = bar.n = self._finished_count

    def execute_runs(self) -> None:
        """Return once every pending run is in `builder`, and `callback` has received it."""
        try:
            self._scheduler.execute(self._store_runs, self._report_progress)
        except BaseException as error:
            is_interrupt = isinstance(error, KeyboardInterrupt)
            if self._checkpoints and (is_interrupt or self._callback_failed):
                self._checkpoints.save_progress(self._scheduler.export_states())
            if is_interrupt and not self._callback_failed:
                self._report_progress()  # a resumed sweep does not report these runs again
            raise

    def _store_runs(self, runs: Int[np.ndarray, " n"], report: Report) -> None:
        self._builder.add(runs, report)
        self._finished_count += len(runs)
        if self._callback and len(runs):
            self._unreported.append(runs)
        if self._checkpoints:
            self._checkpoints.save_if_due(self._scheduler.export_states)

    def _report_progress(self) -> None:
        with self._scheduler.lock:
            batches, self._unreported = self._unreported, []
            finished_count, elapsed = self._finished_count, self._scheduler.get_paused_elapsed()
        if not self._bar.disable:
            self._update_bar(finished_count, finished_count + elapsed / self._run_length)
        if self._callback and batches:
            self._callback_failed = True
            self._callback(self._builder.export_runs(np.sort(np.concatenate(batches))))
            self._callback_failed = False

    def _update_bar(self, finished_count: int, run_equivalents: float) -> None:
        """Redraw it only if it changes, as each redraw is kept in a log file."""
        bar, is_compiling = self._bar, self._scheduler.is_compiling
        state = is_compiling, run_equivalents, int(bar.format_dict["elapsed"])
        if state != self._shown:
            self._shown, bar.n = state, min(run_equivalents, bar.total)
            bar.set_description_str("compiling " if is_compiling else "", refresh=False)
            bar.set_postfix_str(f"{finished_count:,} of {bar.total:,} runs finished")
