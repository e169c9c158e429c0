"""The command line, result tables and figure style of the experiments."""

import argparse
import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.style
import pandas as pd
from matplotlib.figure import Figure
from tqdm import tqdm

type Experiment = Callable[[Path, Any], Iterable[Result]]

_STYLE_LOCK = threading.Lock()  # a Matplotlib style is process-wide


class Result(NamedTuple):
    """A measurement, with the published value and the interval that counts as a match, if any."""

    quantity: str
    measured: float
    published: str = "-"
    low: float = -float("inf")
    high: float = float("inf")

    @property
    def matches_published(self) -> bool:
        return self.low <= self.measured <= self.high


def compare_to_value(quantity: str, measured: Any, published: float, tolerance: float) -> Result:
    text = f"{published:.5g} +- {tolerance:g}"
    return Result(quantity, float(measured), text, published - tolerance, published + tolerance)


def compare_to_range(
    quantity: str, measured: Any, low: float, high: float, tolerance: float = 0
) -> Result:
    text = f"{low:g} to {high:g}" + (f" +- {tolerance:g}" if tolerance else "")
    return Result(quantity, float(measured), text, low - tolerance, high + tolerance)


@contextlib.contextmanager
def open_figure(
    path: Path,
    panel_count: int = 1,
    row_count: int = 1,
    panel_size: tuple[float, float] = (5.5, 4.2),
    **options: Any,
) -> Iterator[Any]:
    """Yield the axes of a figure with `panel_count` panels a row, and save it to `path` on exit."""
    with _STYLE_LOCK, matplotlib.style.context("petroff10"):  # colour-blind safe
        size = 1 + panel_size[0] * panel_count, panel_size[1] * row_count
        figure = Figure(figsize=size, layout="constrained")
        yield figure.subplots(row_count, panel_count, **options)
        figure.savefig(path, dpi=130)


def run_command_line(*experiments: Experiment, serial: Iterable[Experiment] = ()) -> None:
    """Parse the arguments, run `experiments` two at a time, and then `serial` one at a time."""
    parser = argparse.ArgumentParser(description="Reproduce published figures and compare results.")
    parser.add_argument("--out", type=Path, default=Path("runs/figures"), help="output directory")
    parser.add_argument("--seeds", type=int, default=1000, help="runs per setting (default 1000)")
    arguments = parser.parse_args()
    print_results(experiments, arguments.out, arguments.seeds, serial)


def print_results(
    experiments: Iterable[Experiment],
    output_directory: Path,
    size: Any,
    serial: Iterable[Experiment] = (),
) -> None:
    def format_results(run_experiment: Experiment) -> str:
        rows = [
            (*result[:3], "" if result.matches_published else "DIFFERS")
            for result in run_experiment(output_directory, size)
        ]
        frame = pd.DataFrame(rows, columns=["quantity", "measured", "published", ""])
        text = frame.to_string(index=False, float_format="{:.5g}".format)
        return f"\n{run_experiment.__doc__}\n{text}"

    output_directory.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(2) as pool:  # one runs while another compiles, mostly on one core
        for text in itertools.chain(
            pool.map(format_results, experiments), map(format_results, serial)
        ):
            tqdm.write(text)
    print(f"\nThe figures are in {output_directory}")
