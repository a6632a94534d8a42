# Example alerts for Prometheus. List this file under rule_files, and tune the thresholds.
groups:
  - name: isomap
    rules:
      - alert: IsomapDrift
        # About 1% of points are novel on data like the training data.
        expr: |
          sum by (model, version) (increase(isomap_novel_points_total[1h]))
            / (sum by (model, version) (increase(isomap_points_total[1h])) > 200) > 0.05
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the points for {{ $labels.model }}
            version {{ $labels.version }} are far from its training data. Check the callers, or refit.

      - alert: IsomapErrors
        expr: |
          sum by (instance) (rate(isomap_request_seconds_count{status=~"5..", route!~".*ready.*"}[5m]))
            / sum by (instance) (rate(isomap_request_seconds_count[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail on {{ $labels.instance }}. See its log."

      - alert: IsomapSaturated
        expr: |
          sum by (instance) (rate(isomap_request_seconds_count{status="429"}[5m]))
            / sum by (instance) (rate(isomap_request_seconds_count[5m])) > 0.01
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} rejects requests with 429. Add workers or replicas."

      - alert: IsomapReloadingModels
        expr: sum by (instance, model) (increase(isomap_model_loads_total[15m])) > 30
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps reloading {{ $labels.model }}. Raise --max-loaded-memory or --max-loaded."

      - alert: IsomapOutOfFiles
        expr: process_open_fds / process_max_fds > 0.8 and on (instance) isomap_loaded_models
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is near its limit of open files and connections."
