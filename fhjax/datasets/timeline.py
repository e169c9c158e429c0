"""Infer each row's successor in a table, from its index and its entity labels."""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int, Shaped
from numpy.typing import ArrayLike

from fhjax.datasets.columns import is_present, is_time_name

_GAP_RATIO = 1.5  # an interval longer than this multiple of the usual one is a gap
_SAMPLE_SIZE = 20  # labels inspected for unparsed dates
_SECONDS_PER_DAY = 86_400


class Timeline(NamedTuple):
    """The entity and the time of each row.

    Attributes:
        group: Entity labels, or None if there is one entity.
        times: Elapsed time, excluding the days on which a calendar is closed, or None if unknown.
        is_row_number: Whether `times` is a numeric index that may only number the rows.
    """

    group: Shaped[np.ndarray, " T"] | None
    times: Float[np.ndarray, " T"] | None = None
    is_row_number: bool = False


def parse_index(
    index: pd.Index | None, group: Shaped[np.ndarray, " T"] | None, times: ArrayLike | None = None
) -> Timeline:
    """Read entities and times from a pandas index.

    Args:
        index: The table's index, if it has one.
        group: Entity labels, which are combined with the levels of a MultiIndex other than time.
        times: Numbers or dates that replace the index's times.

    Returns:
        Each row's entity and time.

    Raises:
        ValueError: If dates are unparsed, or a MultiIndex has no unique time level.
    """
    levels = [] if index is None else [index.get_level_values(i) for i in range(index.nlevels)]
    levels = [_convert_index(level) for level in levels]
    if len(levels) > 1 and (times is None or group is None):
        time_level = _select_time_level(levels)
        labels = [level for level in levels if level is not time_level]
        group = _encode_labels(labels if group is None else [*labels, group])
        levels = [time_level]
    if times is not None:
        level = _convert_index(pd.Index(times))
        if level.dtype.kind not in "mMiuf" or _has_unparsed_dates(level):
            raise ValueError("times must be numbers or dates: parse them with pandas.to_datetime")
        return Timeline(group, _compute_elapsed_time(level))
    if not levels or (isinstance(index, pd.RangeIndex) and index.name is None):
        return Timeline(group)
    if _has_unparsed_dates(level := levels[0]):
        raise ValueError(
            f"the index contains unparsed dates, such as {str(level.dropna()[0])!r}: parse them "
            "with pandas.to_datetime, or drop the index with reset_index(drop=True)"
        )
    if level.dtype.kind not in "mMiuf":
        return Timeline(group)
    is_row_number = not _is_temporal(level) and not is_time_name(level.name)
    return Timeline(group, _compute_elapsed_time(level), is_row_number)


def sort_by_group(group: Shaped[np.ndarray, " T"] | None, row_count: int) -> Int[np.ndarray, " T"]:
    """Return the row indices that make each group contiguous, in order of first appearance."""
    if group is None:
        return np.arange(row_count)
    return np.argsort(pd.factorize(group, use_na_sentinel=False)[0], kind="stable")


def find_gaps(
    timeline: Timeline,
    is_end: Bool[np.ndarray, " T"],
    episode: Shaped[np.ndarray, " T"] | None = None,
    *,
    is_periodic: bool = False,
) -> Bool[np.ndarray, " T"]:
    """Mark each row that is separated by a gap from the next row of its group.

    Args:
        timeline: The rows' groups and times.
        is_end: Whether each row is known to end an episode. Time may restart after it.
        episode: Episode labels.
        is_periodic: Whether a step is known to be a fixed interval. If not, rows at irregular times
            are consecutive events, with no gaps.

    Returns:
        Whether a gap follows each row, shape [T].

    Raises:
        ValueError: If times do not increase within an episode.
    """
    group, times, is_row_number = timeline
    order = sort_by_group(group, len(is_end))
    is_linked = ~is_end[order[:-1]]
    for labels in (group, episode):
        if labels is not None:
            is_linked &= labels[order[1:]] == labels[order[:-1]]
    rows, next_rows = order[:-1][is_linked], order[1:][is_linked]
    is_gap = np.zeros(len(is_end), bool)
    if group is not None and (times is None or is_row_number):
        unlabelled_count = np.cumsum(~is_present(group))  # such a row may belong to any group
        is_gap[rows] = unlabelled_count[rows] != unlabelled_count[next_rows]
    if times is None or not len(rows):
        return is_gap

    intervals = times[next_rows] - times[rows]
    if is_row_number:
        is_interleaved = (next_rows - rows > 1).any() and len(np.unique(times)) == len(times)
        if is_interleaved or not (intervals > 0).all():
            return is_gap
    elif (is_unordered := intervals <= 0).any():
        raise ValueError(
            f"times must increase, but row {next_rows[is_unordered][0]:,} is not later than row "
            f"{rows[is_unordered][0]:,}: sort them and drop duplicates, or identify each row's "
            "entity with group="
        )
    ratios = intervals / _compute_usual_interval(intervals, None if group is None else group[rows])
    is_regular = np.mean(abs(ratios - 1) <= 0.1) >= 0.5
    is_on_grid = not (abs(ratios - ratios.round()) > 0.1).any()
    if is_regular or (not is_row_number and (is_periodic or is_on_grid)):
        is_gap[rows] |= ratios > _GAP_RATIO
    is_gap[rows] |= np.isnan(intervals)
    return is_gap


def is_interleaved(episode: Shaped[np.ndarray, " T"], is_end: Bool[np.ndarray, " T"]) -> bool:
    """Return whether a label that recurs resumes its episode, instead of starting a new one.

    It does if labels often change after one row, or if only a label's last row ends an episode.
    """
    if not (is_labelled := is_present(episode)).all():
        episode, is_end = episode[is_labelled], is_end[is_labelled]
    if not len(episode) or (episode.dtype.kind != "O" and (episode[1:] >= episode[:-1]).all()):
        return False
    last_rows = np.flatnonzero(np.append(episode[1:] != episode[:-1], True))  # of each label run
    labels, is_run_ended = pd.Index(episode[last_rows]), is_end[last_rows]
    recurs = labels.duplicated(keep="last")
    if not (is_suspended := recurs & ~is_run_ended).any():
        return False
    is_single_row = np.diff(last_rows, prepend=-1) == 1
    ends_once = is_run_ended[labels.duplicated()].any() and not is_run_ended[recurs].any()
    return bool(ends_once or is_single_row[is_suspended].mean() >= 0.25)


def _compute_usual_interval(intervals: np.ndarray, group: np.ndarray | None) -> np.ndarray | float:
    """Return the lower quartile of each group's intervals, or of all if it has fewer than 4."""
    series = pd.Series(intervals)
    overall = series.quantile(0.25, interpolation="lower")
    if group is None:
        return overall
    by_group = series.groupby(pd.factorize(group)[0])
    group_quartiles = by_group.transform("quantile", 0.25, interpolation="lower")
    return np.where(by_group.transform("count") >= 4, group_quartiles, overall)


def _encode_labels(columns: list[ArrayLike]) -> Float[np.ndarray, " T"]:
    """Number each combination of labels. A combination with a missing label is NaN."""
    table = pd.DataFrame({i: np.asarray(column) for i, column in enumerate(columns)})
    return table.groupby(list(table), sort=False).ngroup().to_numpy(float)


def _select_time_level(levels: list[pd.Index]) -> pd.Index:
    """Select the level of a MultiIndex that orders the rows. The others identify an entity."""
    numeric = [level for level in levels if level.dtype.kind in "iuf"]
    candidates = (
        [level for level in levels if _is_temporal(level) or is_time_name(level.name)]
        or list(filter(_has_unparsed_dates, levels))
        or [level for level in numeric if level.name is None]
        or numeric
    )
    if len(candidates) != 1:
        raise ValueError(
            f"the MultiIndex with levels {[level.name for level in levels]} has no unique time "
            'level: name one level "time", or combine several into one level of dates'
        )
    return candidates[0]


def _convert_index(index: pd.Index) -> pd.Index:
    """Convert every representation of times to a DatetimeIndex or a TimedeltaIndex."""
    if isinstance(index, pd.CategoricalIndex):
        index = pd.Index(np.asarray(index), name=index.name)
    if isinstance(index, pd.IntervalIndex):
        index = index.left
    kind = pd.api.types.infer_dtype(index.dropna())
    if kind == "period":
        return pd.PeriodIndex(index).to_timestamp()
    if kind in ("date", "datetime", "datetime64") and not isinstance(index, pd.DatetimeIndex):
        return pd.to_datetime(index, utc=True)  # UTC offsets may differ between rows
    if kind in ("time", "timedelta", "timedelta64"):
        return pd.to_timedelta(index.astype(str) if kind == "time" else index)
    if hasattr(index, "calendar"):  # xarray's CFTimeIndex
        return pd.to_timedelta(index.asi8, unit="us").rename(index.name)
    return index.infer_objects()


def _is_temporal(index: pd.Index) -> bool:
    return index.dtype.kind in "mM"


def _has_unparsed_dates(index: pd.Index) -> bool:
    """Return whether the labels are date strings, or integers such as 20240131 and 202401."""
    if index.dtype.kind in "mMfb" or isinstance(index, pd.RangeIndex) or index.isna().all():
        return False
    labels = index.dropna()
    sample = labels[:: max(len(labels) // _SAMPLE_SIZE, 1)].astype(str)
    if index.dtype.kind in "iu":
        return sample.str.fullmatch(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])?").all()
    with warnings.catch_warnings(action="ignore"):
        years = pd.to_datetime(sample, format="mixed", errors="coerce", utc=True).year
    is_date = (years >= 1800) & (years <= 2200) | sample.str.match(r"(19|20)\d\d\W?[MQW]?\d\d?$")
    return is_date.mean() > 0.5


def _compute_elapsed_time(index: pd.Index) -> Float[np.ndarray, " T"]:
    """Measure times on an axis on which consecutive dates of their calendar are equidistant."""
    if not _is_temporal(index):
        return index.to_numpy(float, na_value=np.nan)
    calendar = index.dropna().unique().sort_values()
    if index.freq is not None or calendar.empty:
        return np.where(index.isna(), np.nan, calendar.get_indexer(index))
    seconds = (index - calendar[0]).total_seconds().to_numpy()
    if index.dtype.kind == "m":
        return seconds
    is_open = np.isin(np.arange(7), calendar.day_of_week)
    if is_open.sum() < 5 or (calendar[-1] - calendar[0]).days < 21:  # too few to infer a weekmask
        is_open = np.arange(7) < (7 if is_open[5:].any() else 5)
    days = index.fillna(calendar[0]).tz_localize(None).to_numpy().astype("datetime64[D]")
    closed_day_count = (days - days.min()).astype(int) - np.busday_count(days.min(), days, is_open)
    return seconds - _SECONDS_PER_DAY * closed_day_count
