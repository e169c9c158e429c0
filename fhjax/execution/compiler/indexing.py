"""Index arithmetic as affine expressions, so that two accesses can be compared."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class _Digit(NamedTuple):
    """`source / divisor % modulus`. The most significant digit has no modulus."""

    source: "Index"
    divisor: int
    modulus: int | None

    def __str__(self) -> str:
        remainder = f" % {self.modulus}u" if self.modulus else ""
        return f"(int)((unsigned){self.source} / {self.divisor}u{remainder})"


@dataclasses.dataclass(frozen=True)
class Index:
    """`constant` plus a sum of non-negative C++ integers, each with a coefficient."""

    UNROLLED_PREFIX = "trip"  # of the counter of a loop that is unrolled
    constant: int = 0
    terms: frozenset[tuple[str | _Digit, int]] = frozenset()

    @staticmethod
    def from_term(term: str | _Digit) -> "Index":
        """Return the index whose value is the C++ expression `term`."""
        return Index(0, frozenset({(term, 1)}))

    def __add__(self, other: "Index | int") -> "Index":
        if not isinstance(other, Index):
            return Index(self.constant + int(other), self.terms)
        terms = Counter(dict(self.terms))
        terms.update(dict(other.terms))
        return _merge_digits(self.constant + other.constant, terms)

    def __mul__(self, factor: int) -> "Index":
        terms = frozenset((term, scale * int(factor)) for term, scale in self.terms if factor)
        return Index(self.constant * int(factor), terms)

    def __sub__(self, other: "Index | int") -> "Index":
        return self + other * -1

    def __str__(self) -> str:
        parts = sorted(f"{t}" if scale == 1 else f"{scale} * {t}" for t, scale in self.terms)
        parts += [str(self.constant)] if self.constant or not parts else []
        return f"({' + '.join(parts)})"

    def format_offset(self) -> str:
        """Add the part that unrolling makes constant in 64 bits, where it folds into an address."""
        static = frozenset(t for t in self.terms if str(t[0]).startswith(self.UNROLLED_PREFIX))
        return f"(long long){Index(0, self.terms - static)} + {Index(self.constant, static)}"

    def is_multiple_of(self, divisor: int) -> bool:
        return math.gcd(self.constant, *(scale for _, scale in self.terms)) % divisor == 0


type Indices = Sequence[Index]

ZERO, LANE = Index(), Index.from_term("lane")  # the latter is the thread's index in its group


def _merge_digits(constant: int, terms: Mapping[str | _Digit, int]) -> Index:
    """Join adjacent digits of one source, so that `ravel_index` undoes `unravel_index`."""
    terms = {term: scale for term, scale in terms.items() if scale}
    digits = [term for term in terms if isinstance(term, _Digit)]
    for low, high in itertools.product(digits, repeat=2):
        if not (radix := low.modulus) or high.source != low.source:
            continue
        if (high.divisor, terms[high]) == (low.divisor * radix, terms[low] * radix):
            joined = _get_digit(low.source, low.divisor, high.modulus and radix * high.modulus)
            scale, _ = terms.pop(low), terms.pop(high)
            return Index(constant, frozenset(terms.items())) + joined * scale
    return Index(constant, frozenset(terms.items()))


def _get_digit(source: Index, divisor: int, modulus: int | None) -> Index:
    if not source.terms:
        quotient = source.constant // divisor
        return Index(quotient % modulus if modulus else quotient)
    is_whole = (divisor, modulus) == (1, None)
    return source if is_whole else Index.from_term(_Digit(source, divisor, modulus))


def ravel_index(indices: Indices, shape: Sequence[int]) -> Index:
    """Return the row-major offset of `indices` in an array of `shape`."""
    offset = ZERO
    for index, length in zip(indices, shape, strict=True):
        offset = offset * length + index if length > 1 else offset
    return offset


def unravel_index(offset: Index, shape: Sequence[int]) -> list[Index]:
    """The row-major indices of an `offset` that lies within `shape`."""
    indices, axes = [ZERO] * len(shape), [axis for axis, n in enumerate(shape) if n > 1]
    for axis in axes:
        stride = math.prod(shape[axis + 1 :])
        if axis == axes[0]:
            whole_rows, offset = _split_multiples(offset, stride)
            indices[axis] = whole_rows + _get_digit(offset, stride, None)
        else:
            indices[axis] = _get_digit(offset, stride, shape[axis])
    return indices


def _split_multiples(offset: Index, divisor: int) -> tuple[Index, Index]:
    """Return a and b >= 0 with `offset = a * divisor + b`, so that only b needs dividing."""
    remaining = frozenset((term, scale) for term, scale in offset.terms if scale % divisor)
    if any(scale < 0 for _, scale in remaining):
        return ZERO, offset
    quotients = frozenset((term, scale // divisor) for term, scale in offset.terms - remaining)
    return Index(offset.constant // divisor, quotients), Index(offset.constant % divisor, remaining)


def insert_indices(others: Indices, axes: Sequence[int], inserted: Indices) -> list[Index]:
    """Put `inserted` at `axes` of the result, and `others` in order at the remaining axes."""
    by_axis, remaining = dict(zip(axes, inserted, strict=True)), iter(others)
    return [by_axis.get(axis) or next(remaining) for axis in range(len(others) + len(axes))]
