import re

import pytest

from benchmarks import segment


@pytest.mark.full
def test_the_benchmark_finds_its_tumours(capsys):
    segment.main(["--stride", "4", "--repeats", "1"])
    calibrated, uncalibrated, archive = map(int, re.findall(r"\| (\d+) \|", capsys.readouterr().out))
    assert 0 < calibrated == archive <= uncalibrated
