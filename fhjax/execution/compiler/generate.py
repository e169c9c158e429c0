"""Walk a region and emit its statements: loops and branches here, other primitives by table."""

import math
from collections.abc import Sequence

from fhjax._core.jaxprs import CALLS
from fhjax.execution.compiler.builder import MAX_REGISTER_SIZE, Builder, Value
from fhjax.execution.compiler.decompositions import DECOMPOSITIONS
from fhjax.execution.compiler.flatten import IDENTITIES
from fhjax.execution.compiler.frame import Frame
from fhjax.execution.compiler.indexing import Indices
from fhjax.execution.compiler.ir import Node, UnsupportedError, Variable
from fhjax.execution.compiler.reductions import REDUCTIONS, get_contracted_shape
from fhjax.execution.compiler.scalars import C_TYPES, ELEMENTWISE, MATH_FUNCTIONS, format_operation
from fhjax.execution.compiler.statements import Buffer, Kind, Statement
from fhjax.execution.compiler.stores import assign_values
from fhjax.execution.compiler.updates import UPDATES
from fhjax.execution.compiler.views import VIEWS

type _Target = Buffer | list[str]  # holds a loop's carry or a branch's result

PRIMITIVES = frozenset(
    {*CALLS, *IDENTITIES, *DECOMPOSITIONS, *ELEMENTWISE, *VIEWS, *REDUCTIONS, *UPDATES}
    | {"cond", "platform_index", "while"}
)
_EXPENSIVE_PRIMITIVES = {*MATH_FUNCTIONS, "atan2", "div", "pow", "rem"}
_MAX_REPEATED_COST = 3  # of an element that is computed again for each of its many reads
_MAX_DUPLICATED_COST = 24  # of an element that is computed again for each of its few consumers


def emit_region(frame: Frame) -> list[Value]:
    """Emit the nodes of the frame's region, and return the values of its outputs."""
    for position, node in enumerate(frame.region.nodes):
        frame.position = position
        values = _lower_node(frame, node)
        for variable, value in zip(node.outputs, values, strict=True):
            frame.values[variable] = frame.builder.load_if_small(value)
    return [frame.get_value(v) for v in frame.region.outputs]


def _lower_node(frame: Frame, node: Node) -> list[Value]:
    builder, primitive = frame.builder, node.primitive
    if primitive not in PRIMITIVES:
        raise UnsupportedError(f"the primitive {primitive} is not supported")
    if not any(v.size for v in node.outputs):
        return [builder.wrap_scalars(v, []) for v in node.outputs]
    if primitive == "while":
        return _lower_while(frame, node)
    if primitive == "cond":
        return _lower_cond(frame, node)
    if primitive in UPDATES:
        return [UPDATES[primitive](frame, node)]
    for variable in node.inputs:
        if _should_materialize(frame, node, variable):
            frame.materialize(variable, preserved=node.inputs)
    lower = VIEWS.get(primitive) or REDUCTIONS.get(primitive) or _lower_elementwise
    result = lower(builder, node, *map(frame.get_value, node.inputs))
    return result if isinstance(result, list) else [result]


def _should_materialize(frame: Frame, node: Node, variable: Variable) -> bool:
    """Whether storing an operand costs less than computing its elements more than once."""
    value = frame.get_value(variable)
    if value.cost <= 1:
        return False
    read_count = node.outputs[0].size
    if node.primitive == "dot_general":
        read_count *= math.prod(get_contracted_shape(node))
    if read_count > variable.size and node.primitive not in ("concatenate", "pad", "stack"):
        return value.cost > _MAX_REPEATED_COST
    if node.primitive in ELEMENTWISE or not frame.is_used_later(variable):
        return False
    return value.cost > _MAX_DUPLICATED_COST or variable in frame.region.outputs


def _lower_elementwise(builder: Builder, node: Node, *operands: Value) -> Value:
    output, dtype = node.outputs[0], operands[0].dtype
    if node.primitive == "bitcast_convert_type" and output.dtype.itemsize != dtype.itemsize:
        raise UnsupportedError("bitcast_convert_type between types of different widths")
    if node.params.get("out_dtype") is not None:
        raise UnsupportedError(f"{node.primitive} with out_dtype is not supported")

    def compute(indices: Indices) -> str:
        scalars = [builder.get_element(operand, indices) for operand in operands]
        expression = format_operation(node.primitive, scalars, dtype, node.params)
        return builder.define(output.dtype, expression)

    cost = 8 if node.primitive in _EXPENSIVE_PRIMITIVES else 1
    return Value.derive(output, compute, operands, cost)


def _lower_while(frame: Frame, node: Node) -> list[Value]:
    builder, (predicate, body) = frame.builder, node.regions
    if predicate.outputs[0].shape:
        raise UnsupportedError("the primitive while is not supported with a batched predicate")
    for variable in node.captures:
        if frame.values[variable].cost > 1:
            frame.materialize(variable, preserved=node.operands)
    targets: list[_Target] = []
    for position, variable in enumerate(node.inputs):
        if variable.size > MAX_REGISTER_SIZE:
            targets.append(frame.claim_buffer(variable, node.operands[position + 1 :]))
        else:
            targets.append(_declare_scalars(builder, variable))
            _assign_targets(builder, targets[-1:], [frame.get_value(variable)])
    captured = [frame.values[v] for v in node.captures]
    with builder.open_block("for (;;)", Kind.LOOP, node.params.get("trip_count")):
        carry = _read_targets(builder, targets, node.outputs)
        (continues,) = emit_region(frame.make_child(predicate, carry, captured + carry))
        builder.emit(f"if (!{builder.get_element(continues)}) break;", Kind.EXIT)
        _assign_targets(builder, targets, emit_region(frame.make_child(body, carry, captured)))
    return _read_targets(builder, targets, node.outputs)


def _lower_cond(frame: Frame, node: Node) -> list[Value]:
    builder, output_sizes = frame.builder, {v.size for v in node.outputs}
    for variable in node.captures:
        buffer = frame.values[variable].buffer
        if buffer and buffer.size in output_sizes:  # so that a branch can update it in place
            frame.release_buffer(buffer)
    scopes, results = [], []
    for region in node.regions:
        child = frame.make_child(region, [], [])
        with builder.enter_scope() as scope:
            results.append(emit_region(child))
        scopes.append(scope)

    targets: list[_Target] = []
    for variable, values in zip(node.outputs, zip(*results, strict=True), strict=True):
        targets.append(_choose_target(builder, variable, values, [*child.pinned, *targets]))
    selector = builder.get_element(frame.get_value(node.inputs[0]))
    for index, (scope, result) in enumerate(zip(scopes, results, strict=True)):
        with builder.enter_scope(scope):
            _assign_targets(builder, targets, result)
        # As in XLA, an index that is out of range takes the last branch.
        condition = f"if ({selector} == {index})" if index < len(scopes) - 1 else ""
        header = f"else {condition}" if index else condition
        builder.scope.statements.append(Statement(header, Kind.BRANCH, body=scope.statements))
    return _read_targets(builder, targets, node.outputs)


def _choose_target(
    builder: Builder, variable: Variable, values: Sequence[Value], unavailable: Sequence[_Target]
) -> _Target:
    """Prefer a buffer that already holds a branch's result, or that a result is computed from."""
    if variable.size <= MAX_REGISTER_SIZE:
        return _declare_scalars(builder, variable)
    results = sorted((v.buffer for v in values if v.buffer), key=lambda buffer: buffer.serial)
    for buffer in (*results, *(buffer for value in values for buffer in value.reads)):
        fits = (buffer.size, buffer.dtype) == (variable.size, variable.dtype)
        if fits and buffer.is_writable and buffer not in unavailable:
            return buffer
    return builder.allocate_buffer(variable)


def _declare_scalars(builder: Builder, variable: Variable) -> list[str]:
    names = [builder.make_name("state") for _ in range(variable.size)]
    for name in names:
        builder.emit(f"{C_TYPES[variable.dtype.name]} {name};")
    return names


def _assign_targets(builder: Builder, targets: Sequence[_Target], values: Sequence[Value]) -> None:
    pairs = list(zip(targets, values, strict=True))
    for names, value in pairs:
        if not isinstance(names, Buffer):
            for name, scalar in zip(names, builder.get_elements(value), strict=True):
                builder.emit(f"{name} = {scalar};")
    assign_values(builder, {target: value for target, value in pairs if isinstance(target, Buffer)})


def _read_targets(
    builder: Builder, targets: Sequence[_Target], variables: Sequence[Variable]
) -> list[Value]:
    return [
        builder.wrap_buffer(target, v.shape)
        if isinstance(target, Buffer)
        else builder.wrap_scalars(v, [builder.copy_scalar(v.dtype, n) for n in target])
        for target, v in zip(targets, variables, strict=True)
    ]
