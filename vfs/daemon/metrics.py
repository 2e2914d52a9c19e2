"""Prometheus metrics. No label is per shard, so their number does not grow with the dataset."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from tfrecordfs.index.base.errors import Error, cause_of
from tfrecordfs.vfs.stats import LATENCY_BUCKETS, Stats


class _Collector(Collector):
    def __init__(self, stats: Stats, shards: Callable[[], dict[str, int]]) -> None:
        self._stats = stats
        self._shards = shards

    def collect(self) -> Iterator[Metric]:
        stats = self._stats
        for name, meaning, value in (
            ("served_bytes", "Bytes served by either route", stats.bytes_served),
            ("in_process_bytes", "Bytes that preloaded readers read", stats.bytes_in_process),
            ("healed_reads", "Reads cured by reading again or by a replica", stats.healed_reads),
            ("restored_records", "Damaged records served as written", stats.restored_records),
            ("substituted_records", "Records served as stand-ins", stats.substituted_records),
            ("failed_reads", "Reads answered with EIO", stats.failed_reads),
            ("dropped_records", "Records lost since the mount began", stats.dropped_records),
            ("outages", "Times that the source was found to be out", stats.outages),
        ):
            yield CounterMetricFamily(f"tfrecordfs_{name}", meaning, value)
        yield GaugeMetricFamily(
            "tfrecordfs_waiting_since_seconds",
            "Unix time since which reads are waiting for the source, or 0 if none is",
            stats.waiting_since or 0,
        )
        bounds = [*map(str, LATENCY_BUCKETS), "+Inf"]
        buckets = list(zip(bounds, accumulate(stats.reads_by_latency), strict=True))
        yield HistogramMetricFamily(
            "tfrecordfs_read_seconds", "Time to answer a read", buckets, stats.read_seconds
        )
        shards = GaugeMetricFamily("tfrecordfs_shards", "Shards by state", labels=["state"])
        for state, number in self._shards().items():
            shards.add_metric([state], number)
        yield shards


def check(address: tuple[str, int]) -> None:
    """Raise now what `serve` would raise after the scan."""
    with _refusals(address):
        family, _, _, _, place = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        socket.create_server(place, family=family).close()


def serve(address: tuple[str, int], stats: Stats, shards: Callable[[], dict[str, int]]) -> str:
    """Returns the address in use, which differs when port 0 was asked for."""
    host, port = address
    registry = CollectorRegistry()
    registry.register(_Collector(stats, shards))
    ProcessCollector(registry=registry)
    with _refusals(address):
        server, _ = start_http_server(port, host, registry)
    return f"[{host}]:{server.server_port}" if ":" in host else f"{host}:{server.server_port}"


@contextmanager
def _refusals(address: tuple[str, int]) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        cause = f"can't serve metrics: {cause_of(error).partition(' (while')[0]}"
        advice = "Choose another address for --metrics."
        raise Error("{}:{}".format(*address), cause, advice) from None
