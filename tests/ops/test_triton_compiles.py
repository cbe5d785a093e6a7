import json
import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize("capability", [75, *(pytest.param(each, marks=pytest.mark.full) for each in (80, 120)), 90])
def test_kernels_compile_without_register_spills(capability, pytestconfig):
    pytest.importorskip("triton")
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.ops.compile_kernels", str(capability)],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=pytestconfig.rootpath,
    )
    kernels = json.loads(printed)
    assert len({kernel["kernel"] for kernel in kernels}) == 8
    assert [kernel for kernel in kernels if kernel["stack"]] == []
