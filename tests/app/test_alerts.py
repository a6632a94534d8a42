"""deploy/alerts.yaml, checked with promtool and against the metrics that a server exports."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

RULES = Path(__file__).parents[2] / "deploy" / "alerts.yaml"
REQUESTS = 'isomap_request_seconds_count{route="/embed", status="%d"}'
# Each series as "start+step", with one step per minute.
HEALTHY = {
    'isomap_points_total{model="m", version="1"}': "0+100",
    'isomap_novel_points_total{model="m", version="1"}': "0+1",
    'isomap_model_loads_total{model="m", version="1"}': "1+0",
    REQUESTS % 200: "0+100",
    REQUESTS % 422: "0+50",
    "isomap_loaded_models": "1+0",
    "process_max_fds": "1000+0",
    "process_open_fds": "50+0",
}
FAULTS = {
    "IsomapDrift": {'isomap_novel_points_total{model="m", version="1"}': "0+20"},
    "IsomapErrors": {REQUESTS % 503: "0+5"},
    "IsomapSaturated": {REQUESTS % 429: "0+5"},
    "IsomapReloadingModels": {'isomap_model_loads_total{model="m", version="1"}': "0+5"},
    "IsomapOutOfFiles": {"process_open_fds": "900+0"},
}


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs Debian's package prometheus")
def test_each_fault_fires_only_its_alert(tmp_path):
    cases = [
        {
            "input_series": [
                {"series": series, "values": f"{values}x60"}
                for series, values in (HEALTHY | fault).items()
            ],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "60m",
                    "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}],
                }
            ],
            "interval": "1m",
        }
        for alert, fault in FAULTS.items()
    ]
    (tmp_path / "cases").write_text(json.dumps({"rule_files": [str(RULES)], "tests": cases}))
    subprocess.run(["promtool", "test", "rules", tmp_path / "cases"], check=True)


def test_alert_rules_use_only_exported_metrics(server):
    server.embed_points("roll", [[1, 2, 3]]).raise_for_status()
    exported = set(re.findall(r"^\w+", server.http.get("/metrics").text, re.MULTILINE))
    assert set(re.findall(r"\b(?:isomap|process)_\w+", RULES.read_text())) <= exported
