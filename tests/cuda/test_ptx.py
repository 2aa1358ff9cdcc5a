"""Every kernel compiles without a GPU, to arithmetic that the update rule allows."""

import os
import re
import subprocess
import sys

import pytest

REFERENCE_KERNELS = {
    "accumulate_moments_kernel",
    "apply_updates_kernel",
    "compute_coefficients_kernel",
    "compute_scores_kernel",
    "encode_rows_kernel",
    "record_losses_kernel",
    "resolve_near_ties_kernel",
}
"""The kernels whose floating-point arithmetic must all match the reference's."""
KERNELS = REFERENCE_KERNELS | {
    "compute_gram_kernel",
    "multiply_codes_kernel",
    "gather_visits_kernel",
    "predict_approximate_kernel",
    "scan_block_kernel",
    "score_block_kernel",
}
CAPABILITIES = [pytest.param(80, marks=pytest.mark.long), 90]
FLOAT_OPCODE = re.compile(r"\b((?:add|sub|mul|mad|fma)[.\w]*)\.f(?:32|64)\b")


@pytest.fixture(scope="module", params=CAPABILITIES, ids="sm_{}".format)
def compiled_kernels(request, tmp_path_factory):
    """(kernel name, PTX without comments) for each variant."""
    directory, capability = tmp_path_factory.mktemp("ptx"), str(request.param)
    subprocess.run(
        [sys.executable, "-m", "tests.cuda.compile_ptx", directory, capability],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_F32_DEFAULT": "tf32"},
        cwd=request.config.rootpath,
        check=True,
    )
    texts = [
        (path.name.partition(".")[0], path.read_text()) for path in directory.iterdir()
    ]
    assert all(f".target sm_{capability}" in text for _, text in texts)
    return [(name, re.sub("//.*", "", text)) for name, text in texts]


def extract_reference_code(name, ptx):
    """Return the PTX that updates weights or computes reference scores, or None."""
    if name == "scan_block_kernel":
        functions = re.split(r"^(?:\.visible )?\.(?=func|entry)", ptx, flags=re.M)
        return "".join(code for code in functions if code.startswith("func"))
    return ptx if name in REFERENCE_KERNELS else None


def test_every_kernel_compiles(compiled_kernels):
    assert {name for name, _ in compiled_kernels} == KERNELS


def test_tensor_cores_multiply_only_in_float64_or_int8(compiled_kernels):
    opcodes = {
        (name == "multiply_codes_kernel", opcode)
        for name, ptx in compiled_kernels
        for opcode in re.findall(r"\w*mma\.(?:sync|mma_async)\S+", ptx)
    }
    assert {is_integer for is_integer, _ in opcodes} == {False, True}
    for is_integer, opcode in opcodes:
        assert (".s32.s8.s8" if is_integer else ".f64.f64.f64.f64") in opcode
    assert not any(".tf32" in ptx for _, ptx in compiled_kernels)


def test_reference_arithmetic_is_neither_fused_nor_flushed_to_zero(compiled_kernels):
    for name, ptx in compiled_kernels:
        if (code := extract_reference_code(name, ptx)) is not None:
            opcodes = set(FLOAT_OPCODE.findall(code))
            # ptxas may fuse an add and a mul that have no explicit rounding mode.
            assert {"add.rn", "mul.rn"} <= opcodes <= {"add.rn", "mul.rn", "sub.rn"}
