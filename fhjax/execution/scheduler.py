"""Keep an executor's slots filled with runs. Run r is seed r % seeds of grid point r // seeds."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int, UInt32

from fhjax.execution.executor import Batch, Executor, States
from fhjax.execution.packing import Packed
from fhjax.execution.program import FINISHED, PAUSED, Report

type Deliver = Callable[[Int[np.ndarray, " n"], Report], None]  # finished runs, and their report

_EMPTY = -1
_MIN_STEPS, _MAX_STEPS = 16, 2**30  # of one call
_MAX_GROWTH = 64
_POLL_SECONDS = 0.1
_MIN_FILL_FRACTION = 1 / 8  # the last runs are split among the workers down to this part of a call


class _CallSize(NamedTuple):
    slot_count: int  # that are filled, of each device's
    max_steps: int


class Scheduler:
    """Executes the `pending` runs, resuming those that have a state in `paused`."""

    def __init__(
        self,
        executor: Executor,
        keys: UInt32[np.ndarray, "seeds 2"],
        pending: Bool[np.ndarray, "points seeds"],
        paused: dict[int, Packed],
    ) -> None:
        self.executor, self.keys = executor, keys
        self.paused = _select_resumable(
            executor, {r: x for r, x in paused.items() if pending.flat[r]}
        )
        seeds = np.arange(len(keys))
        by_group = ((g.points[:, None] * len(keys) + seeds).ravel() for g in executor.groups)
        self.waiting = [runs[pending.ravel()[runs]] for runs in by_group]
        self.waiting_count = sum(map(len, self.waiting))
        self.lock, self._is_running, self._group = threading.RLock(), True, 0
        worker_count = min(executor.worker_count, self.waiting_count)
        self._workers = [_Worker(self) for _ in range(worker_count)]

    def execute(self, deliver: Deliver, poll: Callable[[], None] = lambda: None) -> None:
        """Execute the runs. If either function raises, all workers stop.

        Args:
            deliver: Called by a worker, which holds `lock`, after each call of the executor.
            poll: Called in this thread, periodically and at the end, while the workers continue.
        """
        if not self._workers:
            return

        def work(worker: _Worker) -> None:
            with jax.enable_x64(self.executor.program.dtype == np.float64):  # it is per thread
                while self._is_running and worker.refill():
                    worker.advance(deliver)

        with ThreadPoolExecutor(len(self._workers)) as pool:
            try:
                running = {pool.submit(work, worker) for worker in self._workers}
                while running:
                    stopped, running = wait(running, _POLL_SECONDS, FIRST_EXCEPTION)
                    for future in stopped:
                        future.result()
                    poll()
            finally:
                self._is_running = False

    @property
    def is_compiling(self) -> bool:
        return any(worker.is_compiling for worker in self._workers)

    def get_paused_elapsed(self) -> float:
        """Return the total steps or episodes of the runs that the workers have paused."""
        return sum(worker.paused_elapsed for worker in self._workers)

    def export_states(self) -> dict[int, Packed]:
        """Return the state of each run that has started and not finished, without padding."""
        with self.lock:
            states = (item for worker in self._workers for item in worker.export_states())
            return self.paused | dict(states)

    def find_next_group(self) -> int:
        """Return the first group that has waiting runs, or else the last."""
        while self._group < len(self.waiting) - 1 and not len(self.waiting[self._group]):
            self._group += 1
        return self._group

    def take_runs(self, group: int, count: int) -> Int[np.ndarray, " n"]:
        """Remove up to `count` runs from the queue of `group`, and return them."""
        runs, self.waiting[group] = np.split(self.waiting[group], [count])
        self.waiting_count -= len(runs)
        return runs


class _Worker:
    """One thread's slots, as [device, slot], and their states. All are of one group."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._executor = scheduler, scheduler.executor
        self.is_compiling, self.paused_elapsed = False, 0.0
        self._start_group(0)

    def _start_group(self, group: int) -> None:
        executor, slot_count = self._executor, self._executor.slot_counts[group]
        self._group, self._branch = group, executor.groups[group].branch
        self._state_count = slot_count if executor.is_parallel else 1
        self._runs = np.full((len(executor.devices), slot_count), _EMPTY)
        self._is_resumed = np.zeros((len(executor.devices), self._state_count), bool)
        self._states: States = None
        # The size that last filled `call_seconds` is kept for later sweeps.
        executor_key = executor.name, executor.devices, executor.call_seconds
        self._size_key = *executor_key, slot_count, self._branch
        initial = self._state_count, executor.initial_steps
        filled_count, max_steps = executor.program.cache.get(self._size_key, initial)
        self._size = _CallSize(filled_count, _clip_steps(max_steps))

    def export_states(self) -> Iterator[tuple[int, Packed]]:
        indices, runs = np.flatnonzero(self._is_resumed), self._runs[:, : self._state_count].ravel()
        packed = self._executor.export_states(self._group, self._states) if len(indices) else {}
        sizes = self._executor.program.branches[self._branch].packing.sizes
        for index in indices:
            yield int(runs[index]), {n: rows[index, : sizes[n]] for n, rows in packed.items()}

    def refill(self) -> bool:
        """Fill empty slots with waiting runs, and return whether any slot holds a run."""
        scheduler = self._scheduler
        with scheduler.lock:
            if not (filled_count := int(np.count_nonzero(self._runs != _EMPTY))):
                if not scheduler.waiting_count:
                    return False
                self._start_group(scheduler.find_next_group())
            usable = self._runs[:, : self._size.slot_count]
            slots, devices = np.nonzero(usable.T == _EMPTY)  # so that few runs spread over devices
            count = len(slots)
            if not self._executor.is_parallel:
                quota = -(-(scheduler.waiting_count + filled_count) // self._executor.worker_count)
                quota = max(quota, int(usable.size * _MIN_FILL_FRACTION), filled_count)
                count = min(count, quota - filled_count)
            runs = scheduler.take_runs(self._group, count)
            usable[devices[: len(runs)], slots[: len(runs)]] = runs
            self._import_paused_states()
            return True

    def _import_paused_states(self) -> None:
        paused, runs = self._scheduler.paused, self._runs[:, : self._state_count].ravel()
        if not paused or not len(indices := np.flatnonzero(np.isin(runs, list(paused)))):
            return
        sizes = self._executor.program.state_sizes
        packed = {name: np.zeros((len(runs), size), name) for name, size in sizes.items()}
        states = dict(self.export_states()) | {run: paused.pop(run) for run in runs[indices]}
        self._is_resumed.flat[indices] = True
        for index in np.flatnonzero(self._is_resumed):
            for name, vector in states[runs[index]].items():
                packed[name][index, : len(vector)] = vector
        self._states = self._executor.import_states(self._group, packed)

    def advance(self, deliver: Deliver) -> None:
        self.is_compiling = True
        self._executor.compile_group(self._group)
        self.is_compiling = False
        batch, start_time = self._build_batch(), time.perf_counter()
        report, states = self._executor.advance(batch, self._states)
        status = report.status.reshape(self._runs.shape)
        is_finished, is_paused = status == FINISHED, status == PAUSED
        self._adjust_size(time.perf_counter() - start_time, is_finished, is_paused)
        finished = np.flatnonzero(is_finished)
        is_prefix = not len(finished) or finished[-1] == len(finished) - 1
        selection = slice(len(finished)) if is_prefix else finished  # a slice copies nothing
        with self._scheduler.lock:
            runs, self._runs = self._runs[is_finished], np.where(is_finished, _EMPTY, self._runs)
            self._states, self._is_resumed = states, is_paused
            self.paused_elapsed = float(report.elapsed[is_paused.ravel()].sum())
            if not self._executor.is_parallel:  # a paused run moves to the slot that can resume
                order = np.argsort(self._runs == _EMPTY, stable=True)
                self._runs = np.take_along_axis(self._runs, order, -1)
                self._is_resumed = is_paused.any(-1, keepdims=True)
            deliver(runs, jax.tree.map(lambda rows: rows[selection], report))

    def _build_batch(self) -> Batch:
        scheduler, program = self._scheduler, self._executor.program
        group, runs = self._executor.groups[self._group], self._runs.ravel()
        with scheduler.lock:  # a run with a saved state waits, with those behind it, for a state
            must_wait = np.isin(runs, list(scheduler.paused)) if scheduler.paused else False
        points, seeds = np.divmod(np.maximum(runs, 0), len(scheduler.keys))
        scalars = np.zeros((len(group.points), program.num_scalars), program.dtype)
        scalars[:, : group.scalars.shape[1]] = group.scalars
        return Batch(
            group=self._group,
            max_steps=self._size.max_steps,
            has_waiting_runs=len(scheduler.waiting[self._group]) > 0,
            is_live=(runs != _EMPTY) & np.logical_not(must_wait),
            keys=scheduler.keys.take(seeds, 0),
            scalars=scalars.take(np.searchsorted(group.points, points), 0),
            is_resumed=self._is_resumed.ravel(),
        )

    def _adjust_size(self, seconds: float, is_finished: np.ndarray, is_paused: np.ndarray) -> None:
        """Aim for calls of `call_seconds`, holding few more runs than one will finish."""
        growth = min(self._executor.call_seconds / seconds, _MAX_GROWTH)
        max_steps = self._size.max_steps
        if is_paused.any():
            max_steps = _clip_steps(max_steps * growth)
        slot_count = max(int(is_finished.sum(-1).max() * growth) + 1, self._state_count)
        self._size = _CallSize(slot_count, max_steps)
        # A few last runs take more steps in that time than a full batch would.
        if not self._executor.is_parallel or np.mean(is_finished | is_paused) > 0.5:
            self._executor.program.cache[self._size_key] = self._size


def _select_resumable(executor: Executor, paused: dict[int, Packed]) -> dict[int, Packed]:
    """Drop any state of another size than its run now has, as a horizon's padding may differ."""
    program, resumable = executor.program, {}
    branches = {p: g.branch for g in executor.groups for p in g.points.tolist()} if paused else {}
    for run, state in paused.items():
        state = {name: state.get(name, np.zeros(0, name)) for name in program.state_sizes}
        sizes = program.branches[branches[run // executor.seed_count]].packing.sizes
        if all(len(vector) == sizes[name] for name, vector in state.items()):
            resumable[run] = state
    return resumable


def _clip_steps(step_count: float) -> int:
    return int(min(max(step_count, _MIN_STEPS), _MAX_STEPS))
