"""Measure a table row by row, and print it."""

from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path

import jax
import joblib
import pandas as pd
from scipy import stats
from tqdm import tqdm

from benchmarks.timing import Row


def describe_machine() -> str:
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("jax", "numba", "rlax"))
    return f"{jax.devices()[0].device_kind}, {joblib.cpu_count()} CPU core(s), {versions}"


def print_table(
    name: str,
    measure_rows: Callable[[str], Iterator[Row]],
    match: str,
    csv_path: Path | None = None,
) -> None:
    """Print the rows whose name contains `match`. `csv_path` is rewritten after each row."""
    rows = []
    for row in tqdm(measure_rows(match), name, disable=None, leave=False):
        rows.append(row)
        if csv_path:
            pd.DataFrame(rows).to_csv(csv_path, index=False)
    if not rows:
        return
    frame = pd.DataFrame(rows)
    print(f"\n{measure_rows.__doc__}")
    print(frame.to_string(index=False, float_format="{:.2f}".format, na_rep=""), flush=True)
    if name in ("learners", "off-policy", "sizes"):
        for ratio, column in frame.filter(regex="^x ").items():
            print(f"{ratio}: geometric mean {stats.gmean(column):.2f}, min {column.min():.2f}")
