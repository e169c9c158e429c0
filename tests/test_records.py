"""The signatures and the return values of recorders."""

import functools
import operator

import jax
import jax.numpy as jnp
import pytest

from fhjax.records import call_recorders, convert_recorders


def compute_records(**record):
    """With params of 1, and 10 in place of a key. A sweep converts its recorders twice."""
    recorders = convert_recorders(convert_recorders(record))
    values = call_recorders(recorders, jnp.float32(1), lambda name_hash: 10, ())
    return {name: value.tolist() for name, value in values.items()}


def add(params, other):
    return params + other


@functools.wraps(add)
def add_two(params):
    return add(params, 2)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (add, 11),
        (jax.jit(add), 11),
        (lambda params, key, other=2: params + key + other, 13),
        (lambda params, other=2: params + other, 3),
        (lambda *arguments: len(arguments), 1),
        (functools.partial(add, other=2), 3),
        (functools.partial(add, 2), 3),
        (add_two, 3),
        (jax.jit(add_two), 3),
        (operator.attrgetter("size"), 1),
        (jnp.sum, 1),
    ],
)
def test_only_a_second_required_parameter_gets_a_key(function, expected):
    assert compute_records(x=function) == {"x": expected}


def test_a_dict_gives_a_record_for_each_entry():
    records = compute_records(q=lambda p: {"max": p, 8: [p, 2], "by": {"sign": True}})
    assert records == {"q_max": 1, "q_8": [1, 2], "q_by_sign": 1}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"q": lambda p: {"max": p}, "q_max": lambda p: p}, "two records are called 'q_max'"),
        ({"value": lambda p: {"error": p}}, "record 'value' cannot be called 'value_error'"),
        ({"q": lambda p: {"a b": p}}, "cannot be called 'q_a b'"),
        ({"q": lambda p: None}, "'q' must be a number, an array or a dict"),
        ({"q": lambda p: {"max": "1"}}, "'q_max' must be a number"),
        (
            {"q": lambda p, key, other: p},
            r"take \(params\) or \(params, key\), not \(p, key, other",
        ),
        ({"q": lambda: 0}, r"not \(\)"),
    ],
)
def test_invalid_recorders_are_rejected(record, message):
    with pytest.raises(ValueError, match=message):
        compute_records(**record)
