"""Reduce the runs' values to the lines of a figure, with their labels and counts."""

import itertools

import numpy as np
import pandas as pd
import xarray as xr

from fhjax.analysis import estimators, run_status, settings
from fhjax.analysis.estimators import Columns
from fhjax.analysis.lines import Series
from fhjax.sweeps.labels import get_settings

_MAX_LABELLED_CONFIGURATIONS = 8
BIAS_CAPTION = "Short runs finish first, so a mean with no interval is biased"


class SeriesBuilder:
    """Build a series per setting, or per group of configurations where these are many.

    Args:
        results: A validated result.
        x: The dimension or the setting on the horizontal axis.
        by: The setting that groups the configurations. Defaults to the one that names algorithms.

    Attributes:
        shape: The sizes above 1 of the grid of series that `build_series` returns.
    """

    def __init__(self, results: xr.Dataset, x: str, by: str | None = None) -> None:
        self.results, self.x, self._flags = results, x, run_status.get_flags(results)
        progress = run_status.describe_progress(results)
        self._caption = progress and f"{progress}\n{BIAS_CAPTION}"
        keys = settings.get_config_keys(results)
        if by is not None and by not in keys:
            raise ValueError(f"by={by!r} must be a key of a list of configurations, here {keys}")
        by = by or settings.find_algorithm_setting(results)
        self._by = by if by in keys and by != x else None
        self._is_grouped = x in keys or (
            bool(keys) and x != "config" and results.sizes["config"] > _MAX_LABELLED_CONFIGURATIONS
        )
        self._indexers: dict[str, list[int] | list[np.ndarray]] = {
            dim: list(range(results.sizes[dim]))
            for dim in settings.get_setting_dims(results)
            if dim != x
        }
        if self._is_grouped:
            self._indexers["config"] = self._group_configurations()
        self.shape = [len(indices) for indices in self._indexers.values() if len(indices) > 1]

    def build_series(
        self, values: xr.DataArray, censored: xr.DataArray | None = None, record_label: str = ""
    ) -> list[Series]:
        """Return the series of `values`, in row-major order of `shape`.

        Args:
            values: A value per run, and per point if `x` is not a setting.
            censored: Whether each run ended no episode.
            record_label: The name of the record, for a legend that has several records.
        """
        estimate = estimators.estimate_mean(values.where(~self._flags["diverged"]))
        means = run_status.compute_partial_mean(values, self._flags)
        columns = {"mean": means, "margin": estimate["high"] - estimate["mean"]}
        columns = {name: column.where(np.isfinite(column)) for name, column in columns.items()}
        flags = self._flags | ({} if censored is None else {"ended no episode": censored})
        build = self._build_group if self._is_grouped else self._build_line
        varied, all_series = self._find_varied_settings(means), []
        for indices in itertools.product(*self._indexers.values()):
            where = dict(zip(self._indexers, indices, strict=True))
            series = build(*({n: x.isel(where) for n, x in c.items()} for c in (columns, flags)))
            labels = {"": record_label} | series.settings if record_label else series.settings
            all_series.append(
                series._replace(settings=labels, varied=varied, caption=self._caption)
            )
        return all_series

    def _group_configurations(self) -> list[np.ndarray]:
        """Return the indices of each group's configurations that have a value of `x`."""
        indices = np.arange(self.results.sizes["config"])
        groups = np.zeros_like(indices)
        if self._by is not None:
            groups = pd.factorize(self.results[self._by].values, use_na_sentinel=False)[0]
        has_x = np.ones_like(indices, bool)
        if self.x not in self.results.dims:
            has_x = ~_is_missing(self.results[self.x].values)
        # An empty group keeps its colour, so that the colours agree between figures.
        return [indices[has_x & (groups == group)] for group in range(groups.max() + 1)]

    def _find_varied_settings(self, means: xr.DataArray) -> set[str]:
        is_list = "config" in means.coords
        return {
            format_name(str(name))
            for name, coord in means.coords.items()
            if (len(pd.unique(coord.values.ravel())) if is_list else coord.size) > 1
        }

    def _build_line(self, columns: Columns, flags: Columns) -> Series:
        mean, margin = (columns[name].sortby(self.x) for name in ("mean", "margin"))
        if self.x == "h":  # settings differ in their horizons, and some learners have none
            mean, margin = xr.align(mean.dropna("h"), margin)
        series = self._create_series(mean, margin, mean, _count_flags(flags))
        if self.x not in flags["diverged"].dims:
            return series
        flags = {name: flag.sortby(self.x) for name, flag in flags.items()}
        return _mark_points(series, flags, flags["exploded"].any("seed"))

    def _build_group(self, columns: Columns, flags: Columns) -> Series:
        mean, margin = (columns[name].transpose("config", ...) for name in ("mean", "margin"))
        if not (count := mean.sizes["config"]):
            return self._create_series(mean, margin, mean, [])
        labels = mean.isel(config=0).drop_vars({*settings.get_config_keys(mean)} - {self._by})
        notes = [f"{count:,} configuration{'s' if count > 1 else ''}", *_count_flags(flags, "runs")]
        is_unstable = flags["diverged"] | flags["exploded"]
        is_unstable = is_unstable.any([dim for dim in is_unstable.dims if dim != "config"])
        mean = mean.where(~is_unstable)  # one exploded configuration would flatten all others
        if self.x not in mean.dims:
            series = self._create_series(mean, margin, labels, notes)._replace(is_scatter=True)
            return _mark_points(series, flags, is_unstable)
        stable_count = f"{int((~is_unstable).sum()):,} of " if is_unstable.any() else ""
        mean, notes[0] = mean.sortby(self.x), f"median of {stable_count}{notes[0]}"
        median = mean.median("config") if mean.notnull().any() else mean.isel(config=0)
        series = self._create_series(median, np.nan * median, labels, notes)
        return series._replace(thin_curves=mean.values)

    def _create_series(
        self, mean: xr.DataArray, margin: xr.DataArray, labelled: xr.DataArray, notes: list[str]
    ) -> Series:
        """Create a series whose settings are the scalar coordinates of `labelled`."""
        names = [dim for dim in self._indexers if dim not in labelled.dims]
        names += [str(name) for name, coord in labelled.coords.items() if not coord.ndim]
        labels = {name: labelled[name].item() for name in names if name in labelled.coords}
        if keys := [name for name in labels if "type" in labelled[name].attrs]:
            # Sampled values have many digits, and a configuration's index adds nothing to them.
            given = get_settings(labelled.drop_vars({*labelled.coords} - {*keys}))
            labels = {name: x for name, x in labels.items() if name not in keys} | {
                name: f"{x:.3g}" if isinstance(x, float) and x % 1 else x
                for name, x in given.items()
            }
        if keys or self._is_grouped:
            labels.pop("config", None)
        formatted = {format_name(name): _format_value(value) for name, value in labels.items()}
        points = mean[self.x].values, mean.values, margin.values
        return Series(*points, formatted, set(), self.results.sizes["seed"], ", ".join(notes))


def format_name(name: str) -> str:
    """Return the label of a setting or a record."""
    return name.replace("_", " ")


def _mark_points(series: Series, flags: Columns, is_unstable: xr.DataArray) -> Series:
    """Mark the unstable and the unfinished points of a series that has a setting per point."""
    if "completed" in flags and not flags["completed"].all():
        series = series._replace(is_partial=~flags["completed"].all("seed").values)
    if is_unstable.any():
        note = f"{series.note}; marked x"
        return series._replace(unstable_x=series.x[is_unstable.values], note=note)
    return series


def _format_value(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def _is_missing(labels: np.ndarray) -> np.ndarray:
    return np.isnan(labels) if labels.dtype.kind == "f" else labels.astype(str) == ""


def _count_flags(flags: Columns, unit: str = "") -> list[str]:
    """Return a note for each flag that some run has, and for unfinished runs."""
    counts = {name: int(flag.sum()) for name, flag in flags.items()}
    completed_count, run_count = counts.pop("completed", None), flags["diverged"].size
    notes = [
        " ".join(filter(None, (f"{count:,}", unit if count > 1 else unit[:-1], name)))
        for name, count in counts.items()
        if count
    ]
    if completed_count is not None and completed_count < run_count:
        notes.append(f"{completed_count:,} of {run_count:,} runs finished")
    return notes
