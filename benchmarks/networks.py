"""Our networks beside nnU-Net's, on the same plans: python -m benchmarks.networks [--device cuda] [--compile]

As in nnU-Net, prediction takes one patch at a time, under float16 autocast on a GPU.
"""

import argparse

import torch

from benchmarks.cases import NETWORKS, PEER, BenchmarkCase
from benchmarks.plans import PLANS
from benchmarks.timing import measure_median_seconds, print_header, print_row
from nnunetv2_mamba.utils.devices import describe_device

GPU_CALLS_PER_SAMPLE = 5


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--plans", nargs="+", choices=PLANS, default=list(PLANS))
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--batch", type=int, help="overrides the plans' batch size")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="the training steps, as nnUNetv2_train does on a GPU")
    arguments = parser.parse_args(argv)
    device, names = arguments.device, list(dict.fromkeys([PEER, *arguments.networks]))
    num_calls = GPU_CALLS_PER_SAMPLE if device.type == "cuda" else 1
    torch.backends.cudnn.benchmark = True  # nnUNetv2_train's setting
    print(describe_device(device))
    print_header("Plan", "Network", "Prediction (ms)", "Speed", "Training step (ms)", "Speed", "Memory (GB)", "Ratio")
    for key in arguments.plans:
        plan = PLANS[key]._replace(batch_size=arguments.batch or PLANS[key].batch_size)
        torch.compiler.reset()
        cases = {name: BenchmarkCase(name, plan, device, arguments.compile) for name in names}
        memory = {name: case.measure_training_bytes() for name, case in cases.items()}
        steps = measure_median_seconds(
            {name: case.train for name, case in cases.items()}, device, arguments.repeats, True, num_calls
        )
        predictions = {name: case.predict for name, case in cases.items()}
        patches = measure_median_seconds(predictions, device, 2 * arguments.repeats, num_calls=num_calls)
        for name in names:
            times = [(f"{1000 * each[name]:.1f}", f"{each[PEER] / each[name]:.1f}x") for each in (patches, steps)]
            ratio = memory[name] / memory[PEER]
            print_row(key, name, *times[0], *times[1], f"{memory[name] / 1e9:.2f}", f"{ratio:.0%}")


if __name__ == "__main__":
    main()
