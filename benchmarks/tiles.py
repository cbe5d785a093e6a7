"""The sliding window alone, per patch, in nnU-Net's predictor and in `segment`'s: python -m benchmarks.tiles

Random data is 1.5 patches long along each axis, or 64 slices for a 2D plan. Every mirrored copy counts as a patch.
"""

import argparse
import contextlib
import functools
import io
from collections.abc import Sequence

import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import Tensor, nn

from benchmarks.cases import NETWORKS, OWN_NETWORKS, PEER
from benchmarks.plans import PLANS
from benchmarks.timing import measure_median_seconds, print_header, print_row
from nnunetv2_mamba.inference.tiling import BatchedPredictor
from nnunetv2_mamba.utils.devices import describe_device

NUM_2D_SLICES = 64
PREDICTORS = {"nnUNetv2_predict": nnUNetPredictor, "segment": BatchedPredictor}


def initialize_predictor(
    predictor_class: type,
    network: nn.Module,
    fold_weights: list[dict[str, Tensor]],
    patch: Sequence[int],
    num_classes: int,
    mirror_axes: Sequence[int] | None,
    device: torch.device,
) -> nnUNetPredictor:
    """Make a predictor that can run its sliding window, without a model's directory."""
    configuration = ConfigurationManager({"patch_size": list(patch), "architecture": {}})
    dataset_json = {"labels": {"background": 0} | {f"label {value}": value for value in range(1, num_classes)}}
    with contextlib.redirect_stdout(io.StringIO()):
        predictor = predictor_class(device=device, allow_tqdm=False)
    plans_manager = PlansManager({"label_manager": "LabelManager"})
    predictor.manual_initialization(network, plans_manager, configuration, fold_weights, dataset_json, "", mirror_axes)
    return predictor


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plans", nargs="+", choices=PLANS, default=["cube", "liver", "brain", "liver-2d"])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args(argv)
    print(describe_device(arguments.device))
    print_header("Plan", "Network", "Predictor of", "Per patch (ms)", "Speed")
    for plan_name in arguments.plans:
        plan = PLANS[plan_name]
        shape = [NUM_2D_SLICES, *plan.patch] if len(plan.patch) == 2 else [3 * size // 2 for size in plan.patch]
        data, peer_seconds = torch.randn(1, *shape), None
        for network_name in (PEER, *OWN_NETWORKS):
            for command, predictor_class in PREDICTORS.items():  # one at a time: each sizes its batch by free memory
                network = NETWORKS[network_name](plan)[0].to(arguments.device)
                network.decoder.deep_supervision = False
                model = network, [network.state_dict()], plan.patch, plan.num_classes, range(len(plan.patch))
                predictor = initialize_predictor(predictor_class, *model, arguments.device)
                num_patches = len(predictor._internal_get_sliding_window_slicers(shape)) * 2 ** len(plan.patch)
                predict = functools.partial(predictor.predict_logits_from_preprocessed_data, data)
                seconds = measure_median_seconds({command: predict}, arguments.device, arguments.repeats)[command]
                peer_seconds = peer_seconds or seconds
                per_patch, speed = f"{1000 * seconds / num_patches:.2f}", f"{peer_seconds / seconds:.1f}x"
                print_row(plan_name, network_name, command, per_patch, speed)


if __name__ == "__main__":
    main()
