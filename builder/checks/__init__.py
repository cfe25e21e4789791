"""The graph, sites and engine checks, which compare a rewrite with the original model."""

import os

# ONNX Runtime reads this as it loads. Checking a user's model should report to nobody.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
