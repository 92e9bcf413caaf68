"""Kernels return identical results on other CPU targets, and pass Numba's bounds checks."""

import json
import os
import platform
import subprocess
import sys

import numpy as np
import pytest
from support.paths import TESTS_DIRECTORY

KERNEL_TESTS = ["unit/kernels", "unit/dense/test_centroid_space.py"]

SEARCH_SCRIPT = """
import json, sys, numpy, spann
results = spann.Index.open(sys.argv[1]).search_batch(numpy.load(sys.argv[2]))
print(json.dumps([[hits.ids, hits.scores] for hits in results]))
"""


SCAN_ASSEMBLY_SCRIPT = """
import numba
from spann.kernels.code_simd import compute_block_products as products
from spann.kernels.jit import initialize_numba
initialize_numba()
scan = numba.njit("void(i8, i8, i8, i8)")(lambda a, b, c, d: products(a, b, c, d))
print(*scan.inspect_asm().values())
"""


def run_python(arguments, tmp_path, **variables):
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path / "cache"), **variables}
    result = subprocess.run(
        [sys.executable, *arguments],
        env=environment,
        capture_output=True,
        text=True,
        cwd=TESTS_DIRECTORY,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_generic_cpu_target_returns_identical_results(index, queries, tmp_path):
    generic_target = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    np.save(tmp_path / "queries.npy", queries)
    output = run_python(
        ["-c", SEARCH_SCRIPT, index.path, tmp_path / "queries.npy"], tmp_path, **generic_target
    )
    expected = [[hits.ids, hits.scores] for hits in index.search_batch(queries)]
    assert json.loads(output) == expected
    run_python(["-m", "pytest", "-q", "-n0", *KERNEL_TESTS], tmp_path, **generic_target)


def test_kernels_pass_bounds_checks(tmp_path):
    test_paths = [
        *KERNEL_TESTS,
        "unit/test_index.py",
        "unit/dense/test_search.py",
        "unit/dense/test_edge_cases.py::test_tiny_index_returns_all_rows",
    ]
    run_python(
        ["-m", "pytest", "-qx", "-n0", *test_paths, "-k", "not process"],
        tmp_path,
        NUMBA_BOUNDSCHECK="1",
    )


@pytest.mark.skipif(platform.machine() != "x86_64", reason="requires an x86-64 compiler target")
@pytest.mark.parametrize(
    ("cpu", "features", "instruction"),
    [
        ("nehalem", "+ssse3", "pshufb"),  # the portable form
        ("haswell", "+avx2", "vpshufb"),
        ("cascadelake", "+avx2,+avx512f,+avx512vl,+avx512bw", "vpshufb"),
    ],
)
def test_code_scan_compiles_to_target_instruction(cpu, features, instruction, tmp_path):
    target = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    assert instruction in run_python(["-c", SCAN_ASSEMBLY_SCRIPT], tmp_path, **target)
