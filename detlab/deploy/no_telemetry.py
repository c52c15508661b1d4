"""Import this before ONNX Runtime, OpenVINO or NNCF, which otherwise report usage over the network."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")  # which serves NNCF too, and leaves the consent file alone
