"""Times the calibration's search and its application on a full-size CT: `python -m benchmarks.calibration`."""

import time
from collections.abc import Callable

import numpy as np

from nnunetv2_mamba.evaluation.operating_point import LesionCriteria
from nnunetv2_mamba.evaluation.probabilities import compute_label_map
from nnunetv2_mamba.evaluation.search import ArrayCase, search_operating_point
from nnunetv2_mamba.io.dataset_json import DatasetJson

DATASET = DatasetJson(labels={"background": 0, "liver": 1, "tumour": 2})
SHAPE = (400, 512, 512)
LIVER = np.s_[150:300, 100:350, 80:330]


def make_case(lesion_count: int = 40) -> ArrayCase:
    """Make a box-shaped liver with cubic lesions of random size and probability, of which half are false."""
    rng = np.random.default_rng(0)
    probabilities, reference = np.zeros((3, *SHAPE), np.float16), np.zeros(SHAPE, np.uint8)
    probabilities[0], probabilities[0][LIVER], probabilities[1][LIVER], reference[LIVER] = 1, 0, 1, 1
    for index in range(lesion_count):
        size, probability = rng.integers(2, 20), rng.uniform(0.1, 1)
        starts = [rng.integers(axis.start, axis.stop - size) for axis in LIVER]
        box = tuple(slice(start, start + size) for start in starts)
        probabilities[1][box], probabilities[2][box], reference[box] = 1 - probability, probability, 1 + index % 2
    return ArrayCase(probabilities, reference, 1.0)


def main() -> None:
    """Print the CPU seconds per case of each operation."""
    case = make_case()
    criteria = {"tumour": LesionCriteria(threshold=0.3, min_volume_mm3=20, organ="liver")}
    operations: list[tuple[str, int, Callable[[], object]]] = [
        ("Labels without an operating point", 1, lambda: compute_label_map(case.probabilities, DATASET, 1.0)),
        ("Labels with all three criteria", 1, lambda: compute_label_map(case.probabilities, DATASET, 1.0, criteria)),
        ("Search", 2, lambda: search_operating_point([case, case], DATASET, ["liver"])),
    ]
    for title, case_count, operation in operations:
        start = time.process_time()
        operation()
        print(f"{title}: {(time.process_time() - start) / case_count:.2f} s per case")


if __name__ == "__main__":
    main()
