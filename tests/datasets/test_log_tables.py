"""Indexes, missing values and entities in the tables that logs are made from."""

import dataclasses
import datetime
import io

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from fhjax.datasets import log as log_module
from fhjax.logs import Log, from_series

VALUES = np.arange(40.0)
KEPT_ROWS = np.delete(np.arange(40), [17, 18])
DAYS = pd.date_range("2024-02-20", periods=40)
BUSINESS_DAYS = pd.bdate_range("2024-02-20", periods=40)
INDEXES = {
    "days": DAYS,
    "days across a DST change": DAYS.tz_localize("America/New_York"),
    "hours across a DST change": pd.date_range("2024-03-30", periods=40, freq="h", tz="CET"),
    "mixed UTC offsets": pd.Index(
        [datetime.datetime.fromisoformat(day.isoformat()) for day in DAYS.tz_localize("CET")],
        dtype=object,
    ),
    "month ends": pd.date_range("2024-01-01", periods=40, freq="ME"),
    "quarter periods": pd.period_range("2000Q1", periods=40, freq="Q"),
    "date objects": pd.Index(DAYS.date),
    "time objects": pd.Index(pd.date_range("2024-01-01", periods=40, freq="min").time),
    "categorical dates": pd.CategoricalIndex(DAYS),
    "intervals": pd.interval_range(DAYS[0], periods=40),
    "durations": pd.to_timedelta(VALUES, "ms"),
    "years": pd.Index(np.arange(1980, 2020), name="year"),
    "seconds": pd.Index(VALUES / 10),
    "row numbers": pd.RangeIndex(40),
    "business days": BUSINESS_DAYS,
    "business days without freq": pd.Index(BUSINESS_DAYS.date),
    "business days as periods": BUSINESS_DAYS.to_period("D"),
    "Sunday to Thursday": BUSINESS_DAYS - pd.Timedelta(days=1),
}


def get_pairs(log):
    """Return the first feature of `obs` and of `next_obs` for each transition."""
    steps = log.transitions(log_module.RequiredColumns())[0]
    obs, next_obs = (x.reshape(len(x), -1)[:, 0].tolist() for x in (steps.obs, steps.next_obs))
    return list(zip(obs, next_obs, strict=True))


def list_consecutive_pairs(values):
    return [(value, value + 1) for value in values if value + 1 in values]


@pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
def test_only_missing_rows_of_a_time_index_are_gaps(index):
    complete = pd.Series(VALUES, index)
    for series in (complete, complete.iloc[KEPT_ROWS]):
        expected = list_consecutive_pairs(series.tolist())
        assert get_pairs(from_series(series)) == expected
        assert get_pairs(from_series(series.to_numpy(), times=series.index)) == expected
        assert get_pairs(Log(series, series)) == expected


def test_xarray_time_may_be_any_axis_or_an_auxiliary_coordinate():
    values, days = VALUES[KEPT_ROWS], DAYS[KEPT_ROWS]
    array = xr.DataArray(values, {"time": days})
    for signal in (
        array,
        array.expand_dims(sensor=["a", "b"]),
        xr.Dataset({"a": array, "b": -array}),
        xr.DataArray(values, {"valid": ("row", days)}, "row"),
    ):
        assert get_pairs(from_series(signal)) == list_consecutive_pairs(values.tolist())


def test_holidays_of_an_explicit_calendar_are_not_gaps():
    index = pd.bdate_range("2024-12-02", periods=40, freq="C", holidays=["2024-12-25"])
    assert len(get_pairs(from_series(pd.Series(VALUES, index)))) == 39


def test_irregular_events_and_shuffled_row_numbers_have_no_gaps():
    rng = np.random.default_rng(0)
    for index in (pd.to_datetime(rng.exponential(size=40).cumsum(), unit="s"), rng.permutation(40)):
        assert len(get_pairs(Log(pd.Series(VALUES, index), VALUES))) == 39


def test_time_may_restart_after_an_episode():
    obs = pd.Series(VALUES[:6], pd.Index([0, 1, 2] * 2, name="step"))
    assert get_pairs(Log(obs, obs, truncated=obs == 2)) == [(0, 1), (1, 2), (3, 4), (4, 5)]


@pytest.mark.parametrize("create_log", [from_series, lambda series: Log(series, series)])
@pytest.mark.parametrize(
    ("index", "message"),
    [
        *[
            (DAYS.strftime(pattern), "unparsed dates")
            for pattern in ("%Y-%m-%d", "%d/%m/%Y", "%d.%m.%y", "%b %Y", "%Y%m%d", "%G-W%V")
        ],
        (DAYS.strftime("%Y%m%d").astype(int), "unparsed dates"),
        (INDEXES["quarter periods"].astype(str), "unparsed dates"),
        (pd.MultiIndex.from_arrays([["a"] * 40, DAYS.astype(str)]), "unparsed dates"),
        (pd.MultiIndex.from_product([DAYS[:20], [0, 1]], names=["date", "hour"]), "time level"),
        (pd.MultiIndex.from_product([range(20), [0, 1]]), "time level"),
        (DAYS[:20].repeat(2), "group="),
        *[(INDEXES[name][::-1], "sort") for name in ("days", "durations", "years", "date objects")],
    ],
)
def test_an_ambiguous_index_is_rejected(create_log, index, message):
    with pytest.raises(ValueError, match=message):
        create_log(pd.Series(VALUES, index))


def test_string_labels_that_are_not_dates_are_ignored():
    assert len(get_pairs(from_series(pd.Series(VALUES, [f"row{i}" for i in range(40)])))) == 39


IS_MISSING = np.arange(5) == 2
PAIRS_AROUND_GAP = [(0, 1), (3, 4)]


@pytest.mark.parametrize(
    "column",
    [
        *[[0, 1, missing, 3, 4] for missing in (None, np.nan, pd.NA, pd.NaT, "", " ", "N/A")],
        *[
            pd.Series([0, 1, None, 3, 4], dtype=dtype)
            for dtype in ("Int64", "Float32", "category", object)
        ],
        pd.DataFrame({"a": range(5), "b": pd.array([True, False, None, True, True])}),
        np.ma.masked_array([0, 1, -999, 3, 4], IS_MISSING),
        pd.Series(VALUES[:5], DAYS[:5].where(~IS_MISSING)),
    ],
)
def test_a_missing_value_is_a_gap(column):
    assert get_pairs(Log(column, np.zeros(5))) == PAIRS_AROUND_GAP
    assert get_pairs(from_series(column)) == PAIRS_AROUND_GAP


@pytest.mark.parametrize("name", ["episode", "group"])
@pytest.mark.parametrize(
    "labels",
    [
        *[["a", "a", missing, "a", "a"] for missing in (None, np.nan, pd.NA, "")],
        *[
            pd.Series([7, 7, None, 7, 7], dtype=dtype)
            for dtype in ("string", "Int64", "category", "datetime64[s]")
        ],
        np.ma.masked_array(["a"] * 5, IS_MISSING),
    ],
)
def test_a_missing_label_is_a_gap(name, labels):
    assert get_pairs(Log(VALUES[:5], VALUES[:5], **{name: labels})) == PAIRS_AROUND_GAP


def test_columns_are_paired_by_index_label():
    series = pd.Series(VALUES, DAYS)
    for reversed_column in (series[::-1], series[::-1].to_xarray()):
        assert Log(series, reversed_column).reward.tolist() == VALUES.tolist()
        assert from_series(series, reversed_column).obs[:, 0].tolist() == VALUES.tolist()
    with pytest.raises(ValueError, match="obs and reward have different indexes"):
        Log(series[:-1], series[1:])
    with pytest.raises(ValueError, match="signal and group have different indexes"):
        from_series(series, group=series.reset_index(drop=True))


def test_float32_rounding_in_next_obs_is_not_a_truncation():
    obs = np.random.default_rng(0).normal(size=(6, 3))
    next_obs = np.roll(obs, -1, 0).astype(np.float32)
    next_obs[2, 1] += 1e-3
    steps = Log(obs, np.zeros(6), next_obs=next_obs).transitions(log_module.RequiredColumns())[0]
    assert np.flatnonzero(steps.truncated).tolist() == [2, 5]


PANEL = pd.read_csv(
    io.StringIO(
        "date,store,units\n2024-01-01,a,0\n2024-01-01,b,10\n2024-01-02,a,1\n2024-01-02,b,11\n"
        "2024-01-03,a,2\n2024-01-04,b,13\n2024-01-04,a,3\n2024-01-05,b,14\n"
    ),
    parse_dates=["date"],
)
PANEL_PAIRS = [(0, 1), (1, 2), (2, 3), (10, 11), (13, 14)]


@pytest.mark.parametrize("sort_key", ["date", "store"])
def test_entities_are_learned_separately(sort_key):
    table = PANEL.sort_values(sort_key, kind="stable")
    by_date = table.set_index("date")
    logs = [
        from_series(table["units"], times=table["date"], group=table["store"]),
        from_series(by_date["units"], group=by_date["store"]),
        Log(by_date["units"], by_date["units"], group=by_date["store"]),
        Log(by_date["units"], by_date["units"], episode=by_date["store"]),
    ]
    for levels in (["date", "store"], ["store", "date"]):
        units = table.set_index(levels)["units"]
        logs += [from_series(units), Log(units, units), from_series(xr.DataArray(units))]
    for log in logs:
        assert get_pairs(log) == PANEL_PAIRS
        assert get_pairs(dataclasses.replace(log, reward=-log.reward)) == PANEL_PAIRS


def test_lags_and_splits_of_a_panel_stay_within_each_entity(monkeypatch):
    log = from_series(PANEL["units"], lags=2, times=PANEL["date"], group=PANEL["store"])
    assert log.transitions(log_module.RequiredColumns())[0].obs.tolist() == [[1, 0, 1], [2, 1, 1]]
    log = Log(PANEL["units"], PANEL["units"], group=PANEL["store"])
    assert get_pairs(log.split(0.5)[0]) == [(0, 1), (10, 11)]
    monkeypatch.setattr(log_module, "CHUNK_BYTES", 50)
    chunks = log.iterate_chunks(log_module.RequiredColumns())
    assert np.concatenate([chunk.next_obs for chunk in chunks]).tolist() == [1, 2, 3, 11, 13, 14]


@pytest.mark.parametrize(
    ("labels", "terminated_rows", "expected"),
    [
        ("abab", [], [(0, 2), (1, 3)]),
        ("aabbaa", [], [(0, 1), (2, 3), (4, 5)]),
        ("aabbaa", [5], [(0, 1), (1, 4), (4, 5), (2, 3)]),
    ],
)
def test_a_recurring_episode_label_resumes_only_if_interleaved(labels, terminated_rows, expected):
    rows = np.arange(len(labels))
    log = Log(rows, rows, episode=list(labels), terminated=np.isin(rows, terminated_rows))
    assert [pair for pair in get_pairs(log) if pair[0] not in terminated_rows] == expected
