import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # the tests import ONNX Runtime before the package does
