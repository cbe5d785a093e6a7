"""What nnU-Net's planner gives for some datasets. The benchmarks need no data."""

from typing import NamedTuple


class Plan(NamedTuple):
    patch: tuple[int, ...]
    batch_size: int
    spacing: tuple[float, ...]
    stride_digits: str  # each stage's stride, one digit per axis
    in_plane_stages: int = 0  # the first stages, whose kernels stay within a thick slice
    num_classes: int = 3

    @property
    def strides(self) -> list[list[int]]:
        return [[int(digit) for digit in stage] for stage in self.stride_digits.split()]

    @property
    def kernels(self) -> list[list[int]]:
        in_plane = [3] * (len(self.patch) - 1)
        return [[1 if stage < self.in_plane_stages else 3, *in_plane] for stage in range(len(self.strides))]


PLANS = {
    "cube": Plan((128, 128, 128), 2, (1, 1, 1), "111 222 222 222 222 222"),
    "small-cube": Plan((48, 64, 64), 2, (1, 1, 1), "111 222 222 222 122"),  # under a tenth of the voxels
    "liver": Plan((80, 160, 192), 2, (2.45, 1.42, 1.42), "111 222 222 222 222 122"),
    "brain": Plan((24, 256, 224), 2, (6.5, 0.94, 0.94), "111 122 122 222 222 122", 2, num_classes=2),
    "hippocampus": Plan((40, 56, 40), 9, (1, 1, 1), "111 222 222 222"),
    "liver-2d": Plan((192, 256), 66, (1.42, 1.42), "11 22 22 22 22 22"),
    "brain-2d": Plan((256, 224), 38, (0.94, 0.94), "11 22 22 22 22 22", num_classes=2),
    "hippocampus-2d": Plan((56, 40), 366, (1, 1), "11 22 22 22"),
    "untuned": Plan((48, 96, 160), 2, (3, 1, 1), "111 122 222 222 222", 1, num_classes=4),
}
