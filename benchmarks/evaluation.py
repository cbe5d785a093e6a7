"""All metrics of `evaluate` against MONAI's HD95, on CT-sized phantoms: python -m benchmarks.evaluation"""

import argparse
import multiprocessing
import resource
from functools import partial

import numpy as np

from nnunetv2_mamba.evaluation.metrics import score_label
from nnunetv2_mamba.evaluation.settings import LesionRules
from nnunetv2_mamba.evaluation.volumes import Volume
from nnunetv2_mamba.utils.devices import describe_device

SHAPE = (400, 512, 512)
SPACING = (1.0, 0.75, 0.75)
LABELS = (1, 2)
# The predicted liver's shift in voxels, and the number of 2 x 2 x 2 tumours scattered over each label map.
SCENARIOS = {
    "good prediction": (1, 0),
    "poor prediction": (20, 0),
    "50 small lesions": (1, 50),
    "5,000 small lesions": (1, 5000),
}


def make_phantom(shift: int, num_small_lesions: int, seed: int) -> np.ndarray:
    """A 1.7 litre liver with a rippled surface and twelve tumours."""
    labels = np.zeros(SHAPE, np.uint8)
    centre = np.array([230, 240, 190]) + shift

    def draw_ellipsoid(ellipsoid_centre: np.ndarray, radii: np.ndarray, value: int) -> None:
        box = tuple(slice(int(m - 1.1 * r), int(m + 1.1 * r) + 1) for m, r in zip(ellipsoid_centre, radii, strict=True))
        z, y, x = ((index - m) / r for index, m, r in zip(np.ogrid[box], ellipsoid_centre, radii, strict=True))
        ripple = 0.03 * np.sin(9 * z + seed) * np.sin(11 * y) * np.sin(13 * x)
        labels[box][z**2 + y**2 + x**2 < 1 + ripple] = value

    draw_ellipsoid(centre, np.array([70, 90, 115]), 1)
    rng = np.random.default_rng(0)
    for _ in range(12):
        draw_ellipsoid(centre + rng.uniform(-40, 40, 3), rng.uniform(3, 18) / np.array(SPACING), 2)
    for z, y, x in np.random.default_rng(seed).integers(0, SHAPE, (num_small_lesions, 3)):
        labels[z : z + 2, y : y + 2, x : x + 2] = 2
    return labels


def make_scenario(name: str) -> tuple[np.ndarray, np.ndarray]:
    shift, num_small_lesions = SCENARIOS[name]
    return make_phantom(0, num_small_lesions, seed=1), make_phantom(shift, num_small_lesions, seed=2)


def score_hd95(reference: np.ndarray, prediction: np.ndarray) -> list[float | None]:
    """Compute every metric of each label, and return the one that MONAI is compared on."""
    true, predicted = (Volume(array, np.diag(SPACING), np.zeros(3)) for array in (reference, prediction))
    return [score_label(true, predicted, [label], LesionRules())[0].hd95_mm for label in LABELS]


def measure_peak_gigabytes(name: str) -> float:
    score_hd95(*make_scenario(name))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # kB on Linux


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    # Each peak comes from a fresh process, started before this one loads torch and grows.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        peaks = pool.map(measure_peak_gigabytes, SCENARIOS, chunksize=1)

    import torch

    from benchmarks.peers import import_monai
    from benchmarks.timing import measure_median_seconds, print_header, print_row

    compute_hausdorff_distance = import_monai().metrics.compute_hausdorff_distance
    device = torch.device("cpu")
    print(describe_device(device))
    print_header("Case", "All our metrics", "MONAI's HD95 alone", "Ratio", "Our peak memory")
    for name, peak in zip(SCENARIOS, peaks, strict=True):
        arrays = make_scenario(name)
        true, predicted = (torch.from_numpy(np.stack([a == label for label in LABELS]))[None] for a in arrays)
        monai = partial(compute_hausdorff_distance, predicted, true, True, percentile=95, spacing=SPACING)
        np.testing.assert_allclose(np.array(score_hd95(*arrays)), monai()[0].numpy(), rtol=1e-5)
        candidates = {"evaluate": partial(score_hd95, *arrays), "MONAI": monai}
        seconds, monai_seconds = measure_median_seconds(candidates, device, repeats).values()
        print_row(
            name, f"{seconds:.2f} s", f"{monai_seconds:.2f} s", f"{monai_seconds / seconds:.1f}x", f"{peak:.2f} GB"
        )


if __name__ == "__main__":
    main()
