"""The figures that Prometheus collects. No label holds text that a client chose."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvactors.api.runtime import Runtime
from kvactors.replies import Reply
from kvactors.server.admission import Admission
from kvactors.server.response_store import ResponseStore

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
# Each metric's name and meaning, by the field of DeviceStats that it reports.
_GAUGES = {
    "conversations": ("conversations", "Conversations that are bound to the device."),
    "running": ("sequences_running", "Sequences in the batch."),
    "queued": ("sequences_queued", "Sequences that wait for a place in the batch."),
    "kv_budget": ("kv_budget_bytes", "Room for KV on the device."),
}
_COUNTERS = {
    "steps": ("steps", "Inferences."),
    "computed_tokens": ("computed_tokens", "Positions run through the model, rejected drafts included."),
    "cached_tokens": ("cached_tokens", "Prompt tokens that needed no computing."),
    "generated_tokens": ("generated_tokens", "Tokens of replies."),
    "drafted_tokens": ("drafted_tokens", "Tokens that speculation guessed."),
    "accepted_tokens": ("accepted_tokens", "Guessed tokens that were right."),
    "busy_seconds": ("busy_seconds", "Time spent in steps."),
    "restarts": ("restarts", "Times that the device's engine was rebuilt after a fault."),
}


def is_healthy(state: str) -> bool:
    return state not in ("retired", "closed")


class Metrics(Collector):
    """One app's metrics, in a registry of their own, so that a process can have several apps."""

    def __init__(self, rt: Runtime, admission: Admission, responses: ResponseStore) -> None:
        self._rt, self._admission, self._responses = rt, admission, responses
        registry = self._registry = CollectorRegistry()
        self._requests = Counter(
            "kvactors_requests", "HTTP requests that have ended.", ["route", "status"], registry=registry
        )
        self._duration = Histogram(
            "kvactors_request_seconds",
            "A request's duration.",
            ["route"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._ttft = Histogram(
            "kvactors_first_token_seconds", "Time to a first token.", buckets=_SECONDS, registry=registry
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def note_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._duration.labels(route).observe(seconds)

    def note_reply(self, reply: Reply) -> None:
        if reply.ttft is not None:
            self._ttft.observe(reply.ttft)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("kvactors_admitted", "Replies running or queued.", self._admission.used)
        yield GaugeMetricFamily("kvactors_admission_limit", "The limit on replies.", self._admission.limit)
        yield GaugeMetricFamily("kvactors_responses", "Responses that are kept.", len(self._responses))
        devices = self._rt.stats(actors=False).devices
        for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for field, (name, meaning) in table.items():
                family = kind(f"kvactors_{name}", meaning, labels=["device"])
                for device in devices:
                    family.add_metric([device.name], getattr(device, field))
                yield family
        up = GaugeMetricFamily("kvactors_device_up", "0 once the device is retired.", labels=["device"])
        kv = GaugeMetricFamily("kvactors_kv_bytes", "KV by where it is.", labels=["device", "tier"])
        for device in devices:
            up.add_metric([device.name], is_healthy(device.state))
            for tier, size in device.kv.to_dict().items():
                kv.add_metric([device.name, tier], size)
        yield from (up, kv)
