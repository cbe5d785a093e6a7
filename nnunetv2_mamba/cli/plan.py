"""`nnUNetv2_mamba plan`."""

import argparse
import dataclasses
import json
import shlex
from typing import Any

from nnunetv2_mamba.planning.presets import Preset, list_preset_names, load_preset


def _parse_setting(text: str) -> tuple[str, Any]:
    key, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, not {text!r}")
    try:
        return key, json.loads(f"[{value}]" if "," in value and not value.startswith("[") else value)
    except ValueError:
        return key, value.split(",") if key == "prompt_labels" else value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    presets = "; ".join(f"{name}: {load_preset(name).description}" for name in list_preset_names())
    parser.add_argument("dataset", help="a dataset's number or name")
    parser.add_argument("--preset", choices=list_preset_names(), metavar="PRESET", help=presets)
    parser.add_argument(
        "--set", dest="overrides", nargs="+", action="extend", type=_parse_setting, default=[], metavar="KEY=VALUE",
        help="individual settings, such as num_epochs=100, patch_size=96,160,160 or spacing=2,1,1",
    )  # fmt: skip
    parser.add_argument(
        "-tr", dest="trainer", help="the trainer to plan for (default: the preset's, or PromptMambaTrainer)"
    )
    parser.add_argument("-c", dest="configurations", nargs="+", default=["3d_fullres"], help="default: 3d_fullres")
    parser.add_argument("-p", dest="source", default="nnUNetPlans", help="the plans to start from")
    parser.add_argument("--name", default="mambaPlans", help="the name of the new plans (default: mambaPlans)")
    parser.add_argument("--overwrite", action="store_true", help="replace plans that this command wrote before")


def run(arguments: argparse.Namespace) -> None:
    from nnunetv2_mamba.planning.duration import format_duration
    from nnunetv2_mamba.training.plans import write_plans

    preset = load_preset(arguments.preset) if arguments.preset else Preset()
    preset = dataclasses.replace(preset, trainer=arguments.trainer or preset.trainer)
    plan = write_plans(
        arguments.dataset, preset, dict(arguments.overrides), arguments.configurations, arguments.source,
        arguments.name, arguments.overwrite,
    )  # fmt: skip
    print(f"Wrote {plan.path}")
    for planned in plan.configurations:
        spacing = " x ".join(f"{size:.3g}" for size in planned.entry["spacing"])
        patch = " x ".join(map(str, planned.entry["patch_size"]))
        memory = f", {planned.traced_bytes / 1e9:.1f} GB traced in float32" if planned.traced_bytes else ""
        print(f"\n{planned.name}: {spacing} mm, patch {patch}, batch {planned.entry['batch_size']}{memory}.")
        durations = (f"{format_duration(seconds)} on {device}" for device, seconds in planned.estimated_seconds.items())
        if planned.estimated_seconds:
            print(f"One fold trains in roughly {', or '.join(durations)}.")
        print("Next:")
        for command in plan.list_next_commands(planned, preset):
            print(f"  {shlex.join(command)}")
