"""The hand-written CUDA kernels compile without spills, and the SASS analysis finds their loops."""

import pytest

from benchmarks import cases, sass, with_cuda

cuda_core = pytest.importorskip("cuda.core")
requires_nvdisasm = pytest.mark.skipif(sass.find_nvdisasm() is None, reason="needs nvdisasm")

CASES = {
    case.name: case._replace(run_count=32_768, step_count=5000) for case in cases.LEARNER_CASES
}
VARIANTS = [(name, size) for name, sizes in with_cuda.GROUP_SIZES.items() for size in sizes]


def format_listing(*lines: str) -> str:
    """Prefix each instruction with its address, as nvdisasm does."""
    addresses = iter(range(0, 16 * len(lines), 16))
    return "\n".join(
        line if line.endswith(":") else f"  /*{next(addresses):04x}*/  {line} ;" for line in lines
    )


def compile_kernel(body: str) -> bytes:
    source = f'extern "C" __global__ void kernel(volatile int* data, int count) {{\n{body}\n}}'
    options = cuda_core.ProgramOptions(arch="sm_90")
    return bytes(cuda_core.Program(source, code_type="c++", options=options).compile("cubin").code)


@pytest.mark.slow
@requires_nvdisasm
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("record_every", [None, 100])
@pytest.mark.parametrize(("name", "group_size"), VARIANTS)
def test_kernel_compiles_without_spills(name, group_size, record_every, architecture):
    cubin = with_cuda.compile_case(CASES[name], architecture, record_every, group_size)
    usage = sass.get_resource_usage(cubin)
    assert (usage.stack_bytes, usage.spill_instruction_count) == (0, 0)
    assert 0 < usage.registers <= 128


@pytest.mark.parametrize(
    ("case", "options", "message"),
    [
        (CASES["maze sarsa"], {}, "case must be one of"),
        (CASES["walk td"]._replace(discount=0.9), {}, "discount must be 1"),
        (CASES["walk td"], {"group_size": 8}, "group_size must be one of"),
        (CASES["walk td"], {"record_every": 0}, "positive divisor"),
        (CASES["walk td"], {"record_every": 7}, "positive divisor"),
    ],
)
def test_unsupported_arguments_are_rejected(case, options, message):
    with pytest.raises(ValueError, match=message):
        with_cuda.compile_case(case, "sm_90", **options)


def test_loops_exclude_divergence_handlers_and_subroutines():
    listing = format_listing(
        "MOV R0, RZ",
        ".L_x_0:",
        "MOV R1, RZ",
        ".L_x_1:",
        "BRA.DIV UR4, `(.L_x_4)",
        "SHFL.UP PT, R2, R2, 0x1, RZ",
        ".L_x_2:",
        "CALL.REL.NOINC `($divide)",
        "@P0 BRA `(.L_x_1)",
        ".L_x_3:",
        "STG.E [R4.64], R2",
        "BRA.U !UP0, `(.L_x_3)",
        "@P1 BRA P2, `(.L_x_0)",
        "EXIT",
        ".L_x_4:",
        "WARPSYNC R3",
        "BRA `(.L_x_2)",
        "$divide:",
        "RET.REL.NODEC R20 `(kernel)",
        ".L_x_5:",
        "BRA `(.L_x_5)",
    )
    assert sass.find_loops(listing) == [
        (0x10, 1, 8, False),
        (0x20, 2, 4, False),
        (0x60, 2, 2, False),
    ]


def test_rotated_loop_includes_jump_table_targets():
    listing = format_listing(
        "BRA `(.L_x_2)",
        ".L_x_0:",
        "MOV R0, RZ",
        ".L_x_1:",
        "MOV R1, RZ",
        ".L_x_2:",
        "@P0 EXIT",
        'BRX R2 -0x50 (*"BRANCH_TARGETS .L_x_0,.L_x_1"*)',
    )
    assert sass.find_loops(listing) == [(0x30, 1, 4, False)]


@pytest.mark.slow
@requires_nvdisasm
def test_step_loop_is_the_largest_at_its_depth():
    def count_instructions(store_count: int) -> int:
        loop = "#pragma unroll 1\nfor (int i = 0; i < count; ++i)"
        step = "data[0] = count;" * store_count
        record = "data[1] = count;" * 100
        body = f"{loop} {{\n{loop} data[2] = count;\n{loop} {{ {step} }}\n{record} }}"
        return sass.count_step_instructions(compile_kernel(body))

    assert 20 < count_instructions(20) < 30
    assert count_instructions(40) - count_instructions(20) == 20


@pytest.mark.slow
@requires_nvdisasm
def test_local_array_is_reported():
    body = """int local[64] = {};
    for (int i = 0; i < count; ++i) local[data[i]] += i;
    data[0] = local[count];"""
    usage = sass.get_resource_usage(compile_kernel(body))
    assert usage.stack_bytes == 256
    assert usage.spill_instruction_count > 0
