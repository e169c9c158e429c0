"""Flatten a jaxpr: inline calls, take the CUDA branches, fold constants and remove dead code."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from fhjax._core.jaxprs import CALLS, split_while_inputs
from fhjax._core.random import is_key
from fhjax.execution.compiler.decompositions import DECOMPOSITIONS, KEY_STORAGE, decompose
from fhjax.execution.compiler.ir import Node, Region, UnsupportedError, Variable
from fhjax.execution.compiler.scalars import C_TYPES

_ANNOTATIONS = {"name", "optimization_barrier", "stop_gradient", "xla_metadata_value"}
IDENTITIES = frozenset({"copy", "device_put", "random_clone", *_ANNOTATIONS})


def flatten_jaxpr(jaxpr: Jaxpr) -> Region:
    """Return the region that computes the closed `jaxpr`. A key becomes one uint64."""
    inputs = [_make_variable(variable.aval) for variable in jaxpr.invars]
    return _Flattener({}).build_region(jaxpr, inputs, inputs)


def interpret_jaxpr[T](
    jaxpr: Jaxpr, inputs: list[T], convert: Callable[[Any, Any], T], rule: Callable[..., list[T]]
) -> list[T]:
    """Evaluate a closed jaxpr over symbolic values, and return those of its outputs.

    Args:
        jaxpr: The jaxpr.
        inputs: The symbolic value of each input.
        convert: Makes a symbolic value from a constant and its type.
        rule: Computes an equation's outputs, from the equation and its inputs.
    """
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, constant in zip(jaxpr.constvars, jaxpr.consts, strict=True):
        values[variable] = convert(constant, variable.aval)

    def read(atoms: Iterable[Var | Literal]) -> list[T]:
        return [convert(x.val, x.aval) if isinstance(x, Literal) else values[x] for x in atoms]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, rule(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


class _Flattener:
    """Collects the nodes of one region. Equal scalar constants are one variable in all regions."""

    def __init__(self, scalars: dict[tuple, Variable]) -> None:
        self._scalars = scalars
        self._nodes: dict[tuple | Node, Node] = {}  # by what they compute, which merges duplicates

    def build_region(self, jaxpr: Jaxpr, values: list[Variable], inputs: list[Variable]) -> Region:
        inner = _Flattener(self._scalars)
        outputs = inner._inline(jaxpr, values)
        used, nodes = set(outputs), []
        for node in reversed(inner._nodes.values()):
            if not used.isdisjoint(node.outputs):
                nodes.append(node)
                used.update(node.operands)
        return Region(inputs, nodes[::-1], outputs)

    def _inline(self, jaxpr: Jaxpr, arguments: list[Variable]) -> list[Variable]:
        return interpret_jaxpr(jaxpr, arguments, self._make_constant, self._add_equation)

    def _add_equation(self, equation: JaxprEqn, inputs: list[Variable]) -> list[Variable]:
        name, params = equation.primitive.name, equation.params
        outputs = [_make_variable(v.aval) for v in equation.outvars]  # checks their types
        if not outputs and not equation.effects:
            return []
        if name in IDENTITIES:
            return inputs
        if name in CALLS:
            return self._inline(params[CALLS[name]], inputs)
        if name in DECOMPOSITIONS:
            outputs = self._inline(decompose(equation), inputs)
            if name == "scan" and params["length"]:  # its loop is the newest node
                next(reversed(self._nodes.values())).params = {"trip_count": params["length"]}
            return outputs
        if name == "platform_index":
            matches = (names is None or "cuda" in names for names in params["platforms"])
            index = next((i for i, is_match in enumerate(matches) if is_match), None)
            if index is None:
                raise UnsupportedError("platform_dependent has no branch for cuda")
            return [self._make_constant(index, equation.outvars[0].aval)]
        if name == "cond" and inputs[0].constant is not None:
            return self._inline(params["branches"][inputs[0].uniform_value], inputs[1:])
        if name == "gather" and params["fill_value"] and is_key(equation.outvars[0].aval):
            params = params | {"fill_value": int(params["fill_value"]) * (2**32 + 1)}  # both words

        node = Node(name, inputs, outputs, params)
        if name == "cond":
            return self._add_cond(node)
        if name == "while":
            return self._add_while(equation, node)
        if equation.effects:  # which the removal of dead code would lose
            raise UnsupportedError(f"the primitive {name} has a side effect")
        if folded := self._fold_constants(node):
            return [folded]
        key = name, tuple(inputs), tuple(params.items())
        return self._nodes.setdefault(key, node).outputs

    def _add_cond(self, node: Node) -> list[Variable]:
        """An output that every branch passes through is no output of the node."""
        selector, *arguments = node.inputs
        regions = [self.build_region(jaxpr, arguments, []) for jaxpr in node.params["branches"]]
        by_output = list(zip(*(region.outputs for region in regions), strict=True))
        differing = [i for i, results in enumerate(by_output) if len(set(results)) > 1]
        regions = [Region([], r.nodes, [r.outputs[i] for i in differing]) for r in regions]
        outputs = [node.outputs[i] for i in differing]
        self._nodes[node] = Node("cond", [selector], outputs, regions=regions)
        return [node.outputs[i] if i in differing else v[0] for i, v in enumerate(by_output)]

    def _add_while(self, equation: JaxprEqn, node: Node) -> list[Variable]:
        cond_constants, body_constants, initial = split_while_inputs(equation, node.inputs)
        carry = [Variable(v.shape, v.dtype) for v in node.outputs]
        predicate = self.build_region(node.params["cond_jaxpr"], cond_constants + carry, carry)
        body = self.build_region(node.params["body_jaxpr"], body_constants + carry, carry)
        self._nodes[node] = Node("while", initial, node.outputs, regions=[predicate, body])
        return node.outputs

    def _fold_constants(self, node: Node) -> Variable | None:
        """Resolve constant predicates and whole-array windows, which would hide a buffer."""
        values, output = [v.uniform_value for v in node.inputs], node.outputs[0]
        match node.primitive, values:
            case "select_n", [np.bool_() as predicate, *_]:
                return node.inputs[1 + int(predicate)]
            case "dynamic_slice", _ if node.inputs[0].shape == output.shape:
                return node.inputs[0]
            case "dynamic_update_slice", _ if node.inputs[1].shape == output.shape:
                return node.inputs[1]
            case "and", [np.bool_(), np.bool_()]:
                return self._make_constant(values[0] & values[1], output)
            case "broadcast_in_dim", [np.generic() as value]:
                return self._make_constant(np.broadcast_to(value, output.shape), output)
            case "convert_element_type", [np.bool_() as value]:
                converted = value.astype(output.dtype)
                return self._make_constant(np.broadcast_to(converted, output.shape), output)
        return None

    def _make_constant(self, value: Any, aval: Any) -> Variable:
        variable = _make_variable(aval)
        if is_key(aval):
            with jax.ensure_compile_time_eval():
                words = np.asarray(jax.random.key_data(value), KEY_STORAGE)
            value = words[..., 0] << 32 | words[..., 1]
        variable.constant = np.asarray(value, variable.dtype)
        if variable.shape:
            variable.constant = np.broadcast_to(variable.constant, variable.shape)
            return variable
        return self._scalars.setdefault((variable.dtype, variable.constant.tobytes()), variable)


def _make_variable(aval: Any) -> Variable:
    name = getattr(aval, "dtype", None) and aval.dtype.name
    if name == "key<fry>":
        return Variable(aval.shape, KEY_STORAGE)
    if name not in C_TYPES:
        raise UnsupportedError(f"the type {name or aval} is not supported")
    if aval.size >= 2**31:
        raise UnsupportedError(f"an array of shape {aval.shape} needs 64-bit indices")
    return Variable(aval.shape, np.dtype(name))
