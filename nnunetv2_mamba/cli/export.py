"""The `export` command."""

import argparse
from pathlib import Path

from nnunetv2_mamba.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL_DIR", help="contains plans.json and fold_0, fold_1, ...")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="a new .onnx file")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing file")
    parser.add_argument("-f", "--fold", help="a number or 'all' (default: the only fold)")
    parser.add_argument("--checkpoint", default="checkpoint_final", metavar="NAME", help="default: %(default)s")
    parser.add_argument("--int8", action="store_true", help="quantise the matrix products to 8 bits")
    dice = parser.add_argument_group("comparing the file's Dice with PyTorch's")
    dice.add_argument("--images", type=Path, metavar="SCAN_DIR", help="scans, named as for nnUNetv2_predict")
    dice.add_argument("--references", type=Path, metavar="REFERENCE_DIR", help="their labels")
    dice.add_argument("--cases", nargs="+", metavar="CASE", help="default: all in SCAN_DIR")


def run(arguments: argparse.Namespace) -> None:
    from nnunetv2_mamba.inference.export.exporter import export_model

    report = export_model(
        arguments.model,
        arguments.output,
        fold=arguments.fold,
        checkpoint=arguments.checkpoint,
        int8=arguments.int8,
        images=arguments.images,
        references=arguments.references,
        cases=arguments.cases,
        overwrite=arguments.overwrite,
    )
    (source_name, source), *_, (written_name, written) = report.measurements.items()
    rows = [["Form", "Size (MB)", "Largest logit error", "Per patch (ms)", "Speed"]]
    for name, each in report.measurements.items():
        size, error = f"{each.size_bytes / 1e6:.1f}", "" if each is source else f"{each.logit_error:.1e}"
        speed = source.patch_seconds / each.patch_seconds
        rows.append([name, size, error, f"{1000 * each.patch_seconds:.0f}", f"{speed:.2f}x"])
    options.print_table(rows)
    if report.case_count:
        print(f"\nMean Dice of {report.case_count} case(s), without mirroring:")
        rows = [["Label", source_name, written_name, "Change"]]
        for label in source.dice:
            scores = [_format_score(each.dice[label], ".4f") for each in (source, written)]
            rows.append([label, *scores, _format_score(report.dice_changes.get(label), "+.4f")])
        options.print_table(rows)
    for note in report.notes:
        print(f"Note: {note}")
    print(f"Wrote {arguments.output}")


def _format_score(score: float | None, format_spec: str) -> str:
    return "-" if score is None else format(score, format_spec)
