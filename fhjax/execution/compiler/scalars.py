"""C++ expressions for elementwise primitives, with XLA's results where C++ defines none."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

C_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
    "float32": "float",
    "float64": "double",
}

_OPERATORS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPERATORS |= {"and": "&", "or": "|", "xor": "^"}
_ARITHMETIC = {"add": "+", "add_any": "+", "sub": "-", "mul": "*"}
MATH_FUNCTIONS = {
    name: name
    for name in """acos acosh asin asinh atan atanh cbrt cos cosh erf erfc exp exp2 expm1 lgamma
    log log1p log2 rsqrt sin sinh sqrt tan tanh""".split()  # noqa: SIM905
} | {"erf_inv": "erfinv"}

# In a template, T is the operands' type, and U the unsigned type in which their overflow wraps.
# `choose` evaluates both cases, since the CUDA compiler hoists no branch out of a loop.
_ANY = {name: f"{{0}} {symbol} {{1}}" for name, symbol in _OPERATORS.items()}
_FLOAT = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in _ARITHMETIC.items()},
    **{name: f"{function}({{0}})" for name, function in MATH_FUNCTIONS.items()},
    "abs": "fabs({0})",
    "atan2": "atan2({0}, {1})",
    "ceil": "ceil({0})",
    "div": "{0} / {1}",
    "floor": "floor({0})",
    "is_finite": "isfinite({0})",
    "max": "choose(({0} != {0}) | ({1} != {1}), {0} + {1}, fmax({0}, {1}))",
    "min": "choose(({0} != {0}) | ({1} != {1}), {0} + {1}, fmin({0}, {1}))",
    "neg": "-{0}",
    "nextafter": "nextafter({0}, {1})",
    "pow": "pow({0}, ({T}){1})",
    "rem": "fmod({0}, {1})",
    "sign": "{0} > 0 ? ({T})1 : {0} < 0 ? ({T})-1 : {0}",
    "square": "{0} * {0}",
}
_UNSIGNED = {
    **{name: f"({{U}}){{0}} {symbol} ({{U}}){{1}}" for name, symbol in _ARITHMETIC.items()},
    "div": "{1} == 0 ? ({T})-1 : {0} / {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "min": "{0} < {1} ? {0} : {1}",
    "neg": "0 - ({U}){0}",
    "not": "~{0}",
    "rem": "{1} == 0 ? {0} : {0} % {1}",
    "shift_left": "({U}){1} < {bits} ? ({U}){0} << {1} : 0",
    "shift_right_arithmetic": "({signed}){0} >> (({U}){1} < {bits} ? {1} : {bits} - 1)",
    "shift_right_logical": "({U}){1} < {bits} ? ({unsigned}){0} >> {1} : 0",
    "sign": "({0} > 0) - ({0} < 0)",
    "square": "({U}){0} * ({U}){0}",
}
_SIGNED = _UNSIGNED | {
    "abs": "{0} < 0 ? 0 - ({U}){0} : ({U}){0}",
    "div": "{1} == 0 ? -1 : {1} == -1 ? ({T})(0 - ({U}){0}) : {0} / {1}",
    "rem": "{1} == 0 ? {0} : {1} == -1 ? 0 : {0} % {1}",
}
_TEMPLATES = {
    "f": _ANY | _FLOAT,
    "u": _ANY | _UNSIGNED,
    "i": _ANY | _SIGNED,
    "b": _ANY | _UNSIGNED | {"not": "!{0}"},
}
ELEMENTWISE = frozenset(
    {*_ANY, *_FLOAT, *_SIGNED}
    | {"bitcast_convert_type", "convert_element_type", "integer_pow", "round", "select_n"}
)


def format_literal(value: Any, dtype: np.dtype) -> str:
    """Return a C++ expression with exactly the bits of `value` in `dtype`."""
    c_type = C_TYPES[dtype.name]
    if dtype.kind != "f":
        return f"(({c_type}){int(value) % 2**64}ull)"
    if np.isfinite(value):
        return f"(({c_type}){float(value).hex()})"
    bits = np.asarray(value, dtype).view(f"u{dtype.itemsize}")
    return f"cast_bits<{c_type}>({format_literal(bits, bits.dtype)})"


def format_operation(
    primitive: str, operands: Sequence[str], dtype: np.dtype, params: Mapping[str, Any] = {}
) -> str:
    """Format a primitive of `operands`, which are identifiers or literals of type `dtype`."""
    match primitive:
        case "select_n":
            return format_selection(operands[0], operands[1:])
        case "convert_element_type":
            return _format_conversion(operands[0], dtype, np.dtype(params["new_dtype"]))
        case "bitcast_convert_type":
            return f"cast_bits<{C_TYPES[np.dtype(params['new_dtype']).name]}>({operands[0]})"
        case "round":
            return f"{'rint' if params['rounding_method'] else 'round'}({operands[0]})"
        case "integer_pow":
            power = _format_power(operands[0], abs(params["y"]), dtype)
            return f"1 / {power}" if params["y"] < 0 else power
    bits = 8 * dtype.itemsize
    return _TEMPLATES[dtype.kind][primitive].format(
        *operands,
        T=C_TYPES[dtype.name],
        U=C_TYPES[f"uint{max(bits, 32)}"],
        signed=C_TYPES[f"int{bits}"],
        unsigned=C_TYPES[f"uint{bits}"],
        bits=bits,
    )


def format_selection(index: str, cases: Sequence[str]) -> str:
    """Return the C++ expression `cases[index]`. An index out of range takes the last case."""
    return "".join(f"{index} == {i} ? {case} : " for i, case in enumerate(cases[:-1])) + cases[-1]


def _format_conversion(operand: str, source: np.dtype, target: np.dtype) -> str:
    """A float saturates at an integer type's limits, and NaN becomes 0."""
    cast = f"({C_TYPES[target.name]})"
    if source.kind != "f" or target.kind not in "iu":
        return cast + operand
    limits = np.iinfo(target)
    end = source.type(limits.max + 1)
    low, high = (format_literal(x, source) for x in (limits.min, np.nextafter(end, 0)))
    zero, maximum = (format_literal(x, target) for x in (0, limits.max))
    clamped = f"{cast}fmin(fmax({operand}, {low}), {high})"
    saturated = f"choose({operand} >= {format_literal(end, source)}, {maximum}, {clamped})"
    return f"choose({operand} != {operand}, {zero}, {saturated})"


def _format_power(base: str, exponent: int, dtype: np.dtype) -> str:
    """Square and multiply from the lowest bit, as JAX does, so that it rounds the same way."""
    product = None
    while exponent:
        if exponent & 1:
            product = f"({format_operation('mul', [product, base], dtype)})" if product else base
        base, exponent = f"({format_operation('square', [base], dtype)})", exponent >> 1
    return product or format_literal(1, dtype)
