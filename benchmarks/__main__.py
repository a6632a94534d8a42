"""Run all topics of docs/performance.md, or those named: python -m benchmarks [TOPIC...]"""

import subprocess
import sys

TOPICS = """engine bandwidth features predicting formats tables http_load http_soak serving fitting
diagnostics derived bulk explorer"""

for topic in sys.argv[1:] or TOPICS.split():
    print(f"\n## {topic}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{topic}"], check=True)
