"""ONNX Runtime beside PyTorch, on one patch and this CPU: python -m benchmarks.onnx_export

Both get PyTorch's number of threads, which OMP_NUM_THREADS sets. The weights are random.
"""

import argparse
import functools

import torch
from torch import nn

from benchmarks.cases import NETWORKS, OWN_NETWORKS
from benchmarks.plans import PLANS
from benchmarks.timing import measure_median_seconds, print_header, print_row
from nnunetv2_mamba.inference.export.graph import convert_network
from nnunetv2_mamba.inference.export.quantization import quantize_model
from nnunetv2_mamba.inference.export.runtime import (
    OnnxNetwork,
    compute_logits,
    compute_reference_logits,
    make_test_patches,
)
from nnunetv2_mamba.utils.devices import describe_device


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plans", nargs="+", choices=PLANS, default=["cube", "brain", "liver-2d"])
    parser.add_argument("--networks", nargs="+", choices=OWN_NETWORKS, default=OWN_NETWORKS)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args(argv)
    device = torch.device("cpu")
    print(describe_device(device))
    print_header("Plan", "Network", "Form", "Size (MB)", "Largest logit error", "Per patch (ms)", "Speed")
    for key in arguments.plans:
        for name in arguments.networks:
            torch.manual_seed(0)
            network, patches = NETWORKS[name](PLANS[key])[0], make_test_patches(1, PLANS[key].patch)
            model = convert_network(network, PLANS[key].patch)
            models = {"ONNX float32": model, "ONNX int8": quantize_model(model)}
            sizes = {form: each.ByteSize() for form, each in models.items()}
            sizes["PyTorch"] = sum(weight.nbytes for weight in network.parameters())
            forms: dict[str, nn.Module] = {"PyTorch": network} | {
                form: OnnxNetwork(each) for form, each in models.items()
            }
            expected = compute_reference_logits(network, patches)
            errors = {form: (compute_logits(each, patches) - expected).abs().max() for form, each in forms.items()}
            calls = {form: functools.partial(compute_logits, each, patches[:1]) for form, each in forms.items()}
            times = measure_median_seconds(calls, device, arguments.repeats, warm=True)
            for form, seconds in times.items():
                size, speed = f"{sizes[form] / 1e6:.1f}", f"{times['PyTorch'] / seconds:.2f}x"
                print_row(key, name, form, size, f"{errors[form]:.1e}", f"{1000 * seconds:.0f}", speed)


if __name__ == "__main__":
    main()
