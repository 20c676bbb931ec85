"""The way that a processor with AMX takes, which is oneDNN for all products. Only its answer to
which instructions there are is a stand-in; the kernels are those of AVX-512's bf16."""

import os
from pathlib import Path

import pytest

from harness import is_sanitized, run
from numerics import kit

CLAIM = """
#include <dnnl.h>
dnnl_cpu_isa_t dnnl_get_effective_cpu_isa(void) { return dnnl_cpu_isa_avx512_core_amx; }
"""


@pytest.fixture
def with_amx():
    if "avx512_bf16" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("no bf16 instructions")
    if is_sanitized():
        pytest.skip("a sanitizer must be the first library")
    run("cc", "-shared", "-fPIC", "-xc", "-o", "claim.so", "-", input=CLAIM)
    return {**os.environ, "LD_PRELOAD": str(Path("claim.so").resolve())}


def test_selfcheck_passes(with_amx):
    said = run(*kit.command("selfcheck", threads=2), env=with_amx).stdout
    assert said.endswith("all checks passed\n")


def test_no_product_falls_back_to_the_reference_code(with_amx):
    """That is right but hundreds of times slower, and oneDNN takes it in silence."""
    kit.write_model(Path("model"), hidden_size=256, intermediate_size=512)
    kit.write_samples(Path("data.jsonl"), 4, longest=600)
    command = kit.command(dtype="bf16", batch=4, steps=1)
    said = run(*command, env={**with_amx, "ONEDNN_VERBOSE": "1"}).stdout
    products = [line for line in said.splitlines() if ",exec," in line]
    assert any("BA16a64b2a" in line for line in products), "attention did not use oneDNN"
    assert not {line for line in products if ",ref:" in line}
