"""Compiles the Triton kernels for a GPU that is not here: `python -m tests.ops.compile_kernels 90`.

Prints each kernel's registers and stack bytes (spills) as JSON.
"""

import json
import re
import subprocess
import sys
import tempfile
import types

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from nnunetv2_mamba.ops.causal_convolution import triton_backend as convolution
from nnunetv2_mamba.ops.layer_norm import triton_backend as layer_norm
from nnunetv2_mamba.ops.selective_scan import triton_backend
from nnunetv2_mamba.ops.selective_scan.interface import Scan
from nnunetv2_mamba.ops.signed_distance import triton_backend as distance
from tests.ops.reference import make_random_inputs


def get_resource_usage(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {"kernel": kernel.name, "registers": registers, "stack": stack}


def main(capability):
    """The real launch code runs, so arguments are specialised as they would be on the GPU."""
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        types.SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
        )
    )
    compiled, run = [], JITFunction.run
    JITFunction.run = lambda *arguments, **options: compiled.append(run(*arguments, **options | {"warmup": True}))
    for length, dtype, reverse in ((9, torch.float32, False), (1000, torch.float16, True)):
        scan = Scan(**make_random_inputs(2, length, 128, 16, dtype), delta_softplus=True, reverse=reverse)
        output, states = triton_backend.forward(scan, True)
        triton_backend.backward(scan, states, output)
    tokens, weight = torch.empty(64, 9, 96, dtype=torch.bfloat16, requires_grad=True), torch.empty(96, 1, 4)
    normalized = layer_norm.apply_layer_norm(tokens, torch.empty(96), torch.empty(96), 1e-5)
    torch.autograd.grad(convolution.convolve_and_activate(normalized, weight, torch.empty(96), False), tokens, tokens)
    distance.transform_axis(tokens.detach().half(), 0.125)
    print(json.dumps([get_resource_usage(kernel) for kernel in compiled]))


if __name__ == "__main__":
    main(int(sys.argv[1]))
