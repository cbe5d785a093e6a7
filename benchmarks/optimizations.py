"""Each GPU optimisation on and off, and per-kernel profiles: python -m benchmarks.optimizations -o DIRECTORY"""

import argparse
import collections
import gc
from collections.abc import Callable
from pathlib import Path

import torch
from torch.profiler import DeviceType, profile

from benchmarks.cases import OWN_NETWORKS, BenchmarkCase
from benchmarks.plans import PLANS, Plan
from benchmarks.timing import measure_median_seconds, print_header, print_row
from nnunetv2_mamba.layers.forms import ALL_FORMS, force_gpu_forms
from nnunetv2_mamba.utils.devices import describe_device

VARIANTS = ("default", "no CUDA graph", "float16", "recompute", "no GPU forms", *(f"no {form}" for form in ALL_FORMS))


def write_profile(run: Callable[[], object], path: Path) -> None:
    """Write the microseconds, launch count and name of each CUDA kernel in one call of `run`, slowest first."""
    with profile() as profiler:
        run()
        torch.cuda.synchronize()
    durations = collections.defaultdict(list)
    for event in profiler.events():
        if event.device_type == DeviceType.CUDA:
            durations[event.name].append(event.device_time)
    rows = sorted(((sum(each), len(each), name) for name, each in durations.items()), reverse=True)
    rows.insert(0, (sum(row[0] for row in rows), sum(row[1] for row in rows), "total"))
    path.write_text("".join(f"{duration:8.0f} {count:5} {name}\n" for duration, count, name in rows))


def measure_variant(name: str, plan: Plan, variant: str, compiled: bool, profile_stem: Path | None) -> list[str]:
    """The milliseconds of a training step, its gigabytes, and the milliseconds of a prediction."""
    device = torch.device("cuda")
    torch.compiler.reset()
    gc.collect()
    with force_gpu_forms([form for form in ALL_FORMS if variant not in (f"no {form}", "no GPU forms")]):
        dtype = torch.float16 if variant == "float16" else None
        case = BenchmarkCase(name, plan, device, compiled, use_cuda_graph=variant != "no CUDA graph", dtype=dtype)
        case.network.set_recomputed_stages(2 if variant == "recompute" else 0)
        gigabytes, cells = case.measure_training_bytes() / 1e9, []
        for phase, run in (("step", case.train), ("prediction", case.predict)):
            cells.append(f"{1000 * measure_median_seconds({phase: run}, device, 3, num_calls=3)[phase]:.1f}")
            if profile_stem is not None:
                write_profile(run, Path(f"{profile_stem}_{phase}.txt"))
    return [cells[0], f"{gigabytes:.2f}", cells[1]]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, required=True, help="the directory for the profiles")
    parser.add_argument("--plan", choices=PLANS, default="cube")
    parser.add_argument("--networks", nargs="+", choices=OWN_NETWORKS, default=OWN_NETWORKS)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--compile", action="store_true", help="the training steps; each variant compiles for minutes")
    arguments = parser.parse_args(argv)
    arguments.output.mkdir(parents=True, exist_ok=True)
    torch.backends.cudnn.benchmark = True
    print(describe_device(torch.device("cuda")))
    print_header("Network", "Variant", "Training step (ms)", "Memory (GB)", "Prediction (ms)")
    for name in arguments.networks:
        stem = arguments.output / f"{name}_{arguments.plan}_{'compiled' if arguments.compile else 'eager'}"
        for variant in arguments.variants:
            profile_stem = stem if variant == "default" else None
            print_row(
                name, variant, *measure_variant(name, PLANS[arguments.plan], variant, arguments.compile, profile_stem)
            )


if __name__ == "__main__":
    main()
