"""ONNX export. Importing this package checks for the `onnx` extra, which only its modules need."""

import importlib.util
import os

from nnunetv2_mamba.utils.errors import InputError

if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if importlib.util.find_spec(name) is None]:
    raise InputError(
        f"ONNX export needs {', '.join(missing)}. Install the onnx extra: in nnunetv2-mamba's source directory, "
        'run `pip install ".[onnx]"`.'
    )

# ONNX Runtime's official builds send usage events to Microsoft, unless this is set before it initialises.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
