"""The prediction benchmarks' own logic, on tiny shapes. Their figures are not tested."""

import pytest

from benchmarks import prediction, tiles
from benchmarks.plans import PLANS, Plan
from tests.test_benchmarks import read_table_rows
from tests.workspace import STORED_DIRECTORY, TRAINERS, requires_nnunet_2_9


@pytest.mark.full
@requires_nnunet_2_9
def test_whole_commands(capsys):
    plans = STORED_DIRECTORY / "format_2" / TRAINERS[0] / "plans.json"
    prediction.main([str(plans), "--shape", "20", "40", "40", "--disable-tta", "--trainers", TRAINERS[0]])
    table = read_table_rows(capsys)
    assert [row[1] for row in table] == list(prediction.COMMANDS)
    peer_seconds, seconds = min(float(row[2]) for row in table[:2]), float(table[2][2])
    assert float(table[2][3].removesuffix("x")) == pytest.approx(peer_seconds / seconds, abs=0.15)


@pytest.mark.full
def test_tiles(monkeypatch, capsys):
    monkeypatch.setitem(PLANS, "tiny", Plan((32, 32), 2, (1, 1), "11 22 22"))
    monkeypatch.setattr(tiles, "NUM_2D_SLICES", 2)
    tiles.main(["--plans", "tiny", "--repeats", "1"])
    table = read_table_rows(capsys)
    assert [row[2] for row in table] == list(tiles.PREDICTORS) * 3
    assert table[0][4] == "1.0x" and all(float(row[3]) > 0 for row in table)
