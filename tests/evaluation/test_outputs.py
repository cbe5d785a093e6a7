"""`--overwrite` replaces a command's own files, and never those of another command or of the user."""

from pathlib import Path

import pytest

from tests.evaluation.helpers import read_files, run_command, save_json


@pytest.fixture
def commands(directories):
    stored = Path(__file__).with_name("summary_version_1.json")
    return {
        "evaluate": ["evaluate", *directories, "-np", 1],
        "lesions": ["lesions", directories[1], "-np", 1],
        "compare": ["compare", stored, stored, "--names", "old", "new"],
    }


@pytest.mark.parametrize("name", ["evaluate", "lesions", "compare"])
def test_own_files_are_replaced_and_others_are_kept(commands, tmp_path, name):
    output = tmp_path / "out"
    assert run_command(*commands[name], "-o", output) == 0
    (output / "notes.txt").write_text("keep")
    expected = read_files(output)
    for path in expected.keys() - {output / "notes.txt"}:
        path.write_bytes(expected[path] + b"stale")
    assert run_command(*commands[name], "-o", output, "--overwrite") == 0
    assert read_files(output) == expected


@pytest.mark.parametrize(("first", "second"), [("evaluate", "lesions"), ("lesions", "evaluate")])
def test_the_other_commands_lesions_csv_is_kept(commands, tmp_path, capsys, first, second):
    assert run_command(*commands[first], "-o", tmp_path / "out") == 0
    before = read_files(tmp_path)
    assert run_command(*commands[second], "-o", tmp_path / "out", "--overwrite") == 1
    assert f"lesions.csv was not written by `{second}`" in capsys.readouterr().err
    assert read_files(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "file_name"),
    [
        ("evaluate", "summary.json"),
        ("evaluate", "report.html"),
        ("evaluate", "cases.csv"),
        ("lesions", "burden.csv"),
        ("compare", "comparison.png"),
    ],
)
def test_a_foreign_file_in_the_prediction_directory_is_kept(commands, directories, tmp_path, capsys, name, file_name):
    save_json(directories[1] / file_name, {"foreground_mean": {"Dice": 0.9}, "metric_per_case": []})
    before = read_files(tmp_path)
    assert run_command(*commands[name], "-o", directories[1], "--overwrite") == 1
    assert f"{file_name} was not written by `{name}`" in capsys.readouterr().err
    assert read_files(tmp_path) == before
