"""Several processes under `jax.distributed`. Each has its own runs, gathered at the end."""

import contextlib
import itertools
import os
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax._src.distributed import global_state
from jax.experimental import multihost_utils
from jaxtyping import Bool

from fhjax.types import PyTree

_MAX_POLL_SECONDS = 1.0
_barrier_ids = itertools.count()


def initialize_cluster() -> None:
    """Call `jax.distributed.initialize`, keeping the SIGTERM handler and a sole task's GPUs."""
    jax.config.update("jax_enable_preemption_service", False)  # it replaces the SIGTERM handler
    visible_devices = {k: v for k, v in jax.config.values.items() if k.endswith("_visible_devices")}
    jax.distributed.initialize()
    # JAX restricts each task to the one GPU whose index is the task's rank on its node.
    if _is_only_task_on_node() and "JAX_LOCAL_DEVICE_IDS" not in os.environ:
        for name, value in visible_devices.items():
            jax.config.update(name, value)


def _is_only_task_on_node() -> bool:
    if task_count := os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE"):
        return task_count == "1"
    return os.environ.get("SLURM_STEP_NUM_NODES") == str(global_state.num_processes)


def get_local_run_mask(count: int) -> Bool[np.ndarray, " count"]:
    """Assign runs round-robin, which divides the slow settings among the processes."""
    return np.arange(count) % jax.process_count() == jax.process_index()


def gather_results(builder: Any) -> None:
    """Add the runs of all processes to this process's `ResultBuilder`."""
    if (process_count := jax.process_count()) == 1:
        return
    count = len(builder.done)
    runs = np.resize(np.flatnonzero(get_local_run_mask(count)), -(-count // process_count))
    exported = builder.export_runs(runs).assign(is_done=("run", builder.done[runs]))
    names = [*exported, "run"]
    gathered = _gather_arrays({name: exported[name].values for name in names})
    builder.import_runs({name: x[gathered["is_done"]] for name, x in gathered.items()})


@contextlib.contextmanager
def synchronize_processes() -> Iterator[None]:
    """No process leaves the block before all have, and if one fails in it, all do."""
    try:
        yield
    except Exception:
        _is_true_in_any_process(True)
        raise
    if _is_true_in_any_process(False):
        raise OSError("another process of this sweep failed: see its error")


def _is_true_in_any_process(flag: bool) -> bool:
    if jax.process_count() == 1:
        return flag
    return bool(_gather_arrays(np.array([flag])).any())


def _gather_arrays(arrays: PyTree) -> PyTree:
    _wait_for_processes()
    return multihost_utils.process_allgather(arrays, tiled=True)


def _wait_for_processes() -> None:
    """A barrier with no timeout, which signals can interrupt. A collective has neither property.

    Gloo allows 30 s for its first collective, and processes can finish hours apart. The coordinator
    still ends the job if a process dies.
    """
    if (client := global_state.client) is None:  # a TPU pod needs no coordinator
        return
    directory, poll_seconds = f"fhjax/barrier/{next(_barrier_ids)}", 1e-3
    client.key_value_set(f"{directory}/{jax.process_index()}", "arrived")
    while len(client.key_value_dir_get(directory)) < jax.process_count():
        time.sleep(poll_seconds)
        poll_seconds = min(2 * poll_seconds, _MAX_POLL_SECONDS)
