"""Prometheus metrics. Multiple workers keep them in shared files, which any worker aggregates."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import psutil
from prometheus_client import (
    REGISTRY,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
    multiprocess,
)

_LATENCY_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 60)
_ROW_BUCKETS = (1, 4, 16, 64, 256, 1024, 4096)
_VERSION_LABELS = ["model", "version"]

_REQUEST_LATENCY = Histogram(
    "isomap_request_seconds",
    "Time from a request's headers to the end of its reply.",
    ["method", "route", "status"],
    buckets=_LATENCY_BUCKETS,
)
_MODEL_LATENCY = Histogram(
    "isomap_model_seconds",
    "Latency of the requests that a model answered.",
    _VERSION_LABELS,
    buckets=_LATENCY_BUCKETS,
)
_BATCH_ROWS = Histogram(
    "isomap_batch_rows", "Rows in a run of a model.", _VERSION_LABELS, buckets=_ROW_BUCKETS
)
_POINTS = Counter("isomap_points", "Points embedded.", _VERSION_LABELS)
_NOVEL_POINTS = Counter(
    "isomap_novel_points", "Points embedded whose novelty is above 1.", _VERSION_LABELS
)
_MODEL_LOADS = Counter("isomap_model_loads", "Times that a worker loaded a model.", _VERSION_LABELS)
FINISHED_JOBS = Counter("isomap_jobs", "Jobs that have ended.", ["kind", "state"])
LOADED_MODELS = Gauge("isomap_loaded_models", "Versions in memory.", multiprocess_mode="livesum")


@cache
def get_request_histogram(method: str, route: str, status: int) -> Histogram:
    """Return the latency series for these labels. It is cached, because `labels` is slow."""
    return _REQUEST_LATENCY.labels(method, route, status)


class ModelMetrics:
    """The series of one version of a model.

    Parameters
    ----------
    name, version
        The values of the labels `model` and `version`.
    """

    def __init__(self, name: str, version: int) -> None:
        self.observe_batch_rows = _BATCH_ROWS.labels(name, version).observe
        self.observe_latency = _MODEL_LATENCY.labels(name, version).observe
        self.count_load = _MODEL_LOADS.labels(name, version).inc
        self._points = _POINTS.labels(name, version)
        self._novel_points = _NOVEL_POINTS.labels(name, version)

    def count_points(self, point_count: int, novel_count: int) -> None:
        """Record `point_count` embedded points, of which `novel_count` are novel."""
        self._points.inc(point_count)
        if novel_count:
            self._novel_points.inc(novel_count)


@dataclass
class _StaticCollector:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def render_metrics(list_version_numbers: Callable[[str], Iterable[int]]) -> bytes:
    """Render the metrics of all workers.

    Parameters
    ----------
    list_version_numbers
        Maps a model name to its stored versions. The series of other versions are filtered out
        here, because they cannot be removed from the shared files.

    Returns
    -------
    bytes
        Prometheus's text format.
    """
    directory = os.environ.get("PROMETHEUS_MULTIPROC_DIR")
    families = list(REGISTRY.collect() if directory is None else _collect_from_workers(directory))
    get_version_labels = cache(lambda name: set(map(str, list_version_numbers(name))))

    def is_current(labels: dict[str, str]) -> bool:
        return "model" not in labels or labels["version"] in get_version_labels(labels["model"])

    for family in families:
        family.samples = [sample for sample in family.samples if is_current(sample.labels)]
    return generate_latest(_StaticCollector(families))


def _collect_from_workers(directory: str) -> Iterator[Metric]:
    """Yield each live worker's process metrics, then the sums of the files in `directory`."""
    process_families: dict[str, Metric] = {}
    for gauge_file in Path(directory).glob("gauge_livesum_*.db"):  # One per worker.
        if not psutil.pid_exists(pid := int(gauge_file.stem.rpartition("_")[2])):
            multiprocess.mark_process_dead(pid)  # type: ignore[no-untyped-call]
            continue
        for family in ProcessCollector(pid=partial(int, pid), registry=None).collect():
            merged = Metric(family.name, family.documentation, family.type)
            for sample in family.samples:
                merged = process_families.setdefault(family.name, merged)
                merged.add_sample(sample.name, {"worker": str(pid)}, sample.value)
    yield from process_families.values()
    yield from multiprocess.MultiProcessCollector(None).collect()  # type: ignore[no-untyped-call]
