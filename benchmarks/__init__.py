"""Speed and memory benchmarks, one module per topic: `python -m benchmarks.engine`."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
