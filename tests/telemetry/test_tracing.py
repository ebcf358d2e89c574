import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import messaging_attributes
from opentelemetry.trace import SpanKind, StatusCode

from guild import Guild, Retry
from guild.core.extras import install_hint
from guild.streams.keys import Keys
from tests.support.guilds import spec_of
from tests.support.ports import HOST
from tests.support.processes import PATIENCE, environment, run_guild
from tests.support.scripted import Go, Note, Resume, guild_of, parked
from tests.support.waiting import eventually
from tests.telemetry.mill import Flour, Mill, Order, Shop, Stall, Trouble

PRIVATE = "hunter2"
FILE = """\
id: village
agents:
  - {id: shop, class_name: tests.telemetry.mill.Shop}
  - {id: mill, class_name: tests.telemetry.mill.Mill, topics: [sold]}
"""


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "village.yaml").write_text(FILE)
    return path


@pytest.fixture
def spans(monkeypatch):
    """Lists this process's spans by name. `set_tracer_provider` could not be undone after the test."""
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    return lambda name="": [span for span in exporter.get_finished_spans() if span.name.startswith(name)]


@pytest.fixture
def collector():
    """An OTLP collector on loopback, with the request bodies that it has `received`."""

    class Export(BaseHTTPRequestHandler):
        def do_POST(self):
            server.received.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    with HTTPServer((HOST, 0), Export) as server:
        server.received = []
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


def exported(collector):
    """Each span that the collector has, with the name of its service."""
    for body in collector.received:
        for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
            [service] = [a.value.string_value for a in batch.resource.attributes if a.key == "service.name"]
            yield from ((service, span) for scope in batch.scope_spans for span in scope.spans)


def village(**settings):
    return spec_of(settings=settings, shop=Shop, mill=(Mill, {"topics": ["sold"]}))


async def test_one_trace_joins_a_client_and_two_workers(file, redis_url, processes, collector, spans):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{HOST}:{collector.server_port}"}
    workers = [
        processes.worker(file, "--agent", agent, url=redis_url, env=env | more, ready=False)
        for agent, more in {"shop": {}, "mill": {"OTEL_SERVICE_NAME": "the-mill"}}.items()
    ]
    for worker in workers:
        worker.wait_ready()
    async with Guild.connect("village", redis_url) as guild:
        await guild.ask("shop", Order(note=PRIVATE))
        await guild.wait_idle()
    assert [worker.stop() for worker in workers] == [0, 0]

    [root], found = spans(), list(exported(collector))
    assert not any(PRIVATE.encode() in body for body in collector.received)
    assert {int.from_bytes(span.trace_id) for _, span in found} == {root.context.trace_id}

    def below(parent, depth=0):
        for service, span in sorted(found, key=lambda each: each[1].start_time_unix_nano):
            if span.parent_span_id == parent:
                yield f"{'  ' * depth}{service}: {span.name}"
                yield from below(span.span_id, depth + 1)

    assert list(below(root.context.span_id.to_bytes(8))) == [
        "village: process shop",
        "  village: create",
        "    the-mill: process mill",
        "      the-mill: turn the stones",
        "  village: create",
        "    the-mill: process mill",
    ]


async def test_spans_follow_the_messaging_conventions(redis_url, spans):
    async with Guild.run(village(), redis_url) as guild:
        receipt = await guild.publish(f"sold/{PRIVATE}", Flour(note=PRIVATE))
        await guild.wait_idle()
    created, processed = spans()
    assert (created.name, created.kind) == ("create", SpanKind.PRODUCER)
    assert (processed.name, processed.kind) == ("process mill", SpanKind.CONSUMER)
    assert processed.parent.span_id == processed.links[0].context.span_id == created.context.span_id
    assert processed.attributes["guild.topic"] == "sold"
    standard = [value for name, value in vars(messaging_attributes).items() if name.startswith("MESSAGING_")]
    for span in created, processed:
        assert [name for name in span.attributes if name not in standard and name[:6] != "guild."] == []
        assert messaging_attributes.MessagingOperationTypeValues(span.attributes["messaging.operation.type"])
        assert span.attributes["messaging.message.conversation_id"] == receipt.conversation_id
        assert PRIVATE not in span.to_json()


@pytest.mark.parametrize(
    ("message", "errors"),
    [
        (Trouble(kind="fail", note=PRIVATE), ["ConnectionError"] * 2),
        (Stall(), ["HandlerTimeout"] * 2),
        (Trouble(kind="refuse", note=PRIVATE), [None]),
    ],
)
async def test_each_attempt_has_a_span_with_only_the_type_of_its_error(redis_url, spans, message, errors):
    async with Guild.run(village(attempts=2), redis_url) as guild:
        await guild.send("mill", message)
        await eventually(guild.dead_letters, PATIENCE)
    attempts = spans("process")
    assert [span.attributes.get("error.type") for span in attempts] == errors
    for number, (span, error) in enumerate(zip(attempts, errors, strict=True), 1):
        assert span.attributes["guild.attempt"] == number
        assert span.status.status_code == (StatusCode.ERROR if error else StatusCode.UNSET)
        assert PRIVATE not in span.to_json()


async def test_a_handover_is_no_error_and_the_next_worker_stays_in_the_trace(redis_url, redis_server, spans):
    async def waits():
        async with Guild.run(village(), redis_url) as guild:
            await eventually(lambda: guild._worker.tenures[0].agents["mill"].scheduler.blocked, PATIENCE)

    async with Guild.connect(village(), redis_url) as client:
        await client.send("mill", Trouble(kind="sleep"))
    await waits()
    # Without the record of its wait, the next worker replays the handler at once.
    assert redis_server.call("DEL", Keys(village().id).waiting) == 1
    await waits()
    assert [(span.attributes["guild.interrupted"], span.status.is_unset) for span in spans("process")] == [
        ("abandoned", True)
    ] * 2
    assert len({span.context.trace_id for span in spans()}) == 1


async def test_a_mismatch_is_an_error(redis_url, spans):
    async def before(state, message, ctx):
        await ctx.wait_for(Resume)

    async def after(state, message, ctx):
        await ctx.sleep(1)

    async with Guild.run(guild_of(before), redis_url) as guild:
        await guild.send("main", Go())
        await guild.wait_idle()
    async with Guild.run(guild_of(after), redis_url) as guild:
        await guild.send("main", Resume())
        await eventually(lambda: parked(guild), PATIENCE)
    span = spans("process main")[-1]
    assert (span.attributes["error.type"], span.status.status_code) == ("ReplayMismatch", StatusCode.ERROR)


async def test_a_delayed_message_stays_in_its_trace(redis_url, spans):
    async with Guild.run(village(), redis_url) as guild:
        await guild.send("shop", Trouble(kind="none"))
        await eventually(lambda: spans("process mill"), PATIENCE)
    assert len({span.context.trace_id for span in spans()}) == 1


@pytest.mark.parametrize("context", [None, {"traceparent": "nonsense"}])
async def test_a_message_without_a_valid_context_starts_its_own_trace(redis_url, spans, context):
    with trace.get_tracer("test").start_as_current_span("main"):
        async with Guild.run(village(), redis_url) as guild:
            guild._observer.stamp = lambda head: context and head.update(trace=context)
            await guild.ask("mill", Order(note=""))
    [span] = spans("process")
    assert (span.parent, span.links) == (None, ())


@pytest.mark.parametrize(
    "variable", [("OTEL_SDK_DISABLED", "true"), ("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", "redis, guild")]
)
async def test_tracing_can_be_switched_off(redis_url, spans, monkeypatch, variable):
    monkeypatch.setenv(*variable)
    async with Guild.run(village(), redis_url) as guild:
        await guild.ask("mill", Order(note=""))
    assert [span.name for span in spans()] == ["turn the stones"]


def test_importing_opentelemetry_does_not_switch_tracing_on():
    assert Guild.run(village(), "memory://")._observer is None


def test_nothing_is_imported_when_telemetry_is_off(redis_url):
    script = f"""
import asyncio, sys
from guild import Guild
from guild.telemetry.configuration import trace_as_configured
from tests.cli.agents import Account, Withdraw
from tests.support.guilds import spec_of

async def main():
    trace_as_configured("test")
    async with Guild.run(spec_of(account=Account), {redis_url!r}) as guild:
        print(await guild.ask("account", Withdraw(amount=0)), guild._observer)

asyncio.run(main())
print([name for name in sys.modules if name.startswith(("opentelemetry", "prometheus_client"))])
"""
    done = subprocess.run([sys.executable, "-c", script], env=environment(), capture_output=True, text=True)
    assert done.stdout == "{'total': 0} None\n[]\n", done.stderr


def test_a_worker_refuses_an_exporter_that_it_lacks(file):
    result = run_guild("worker", file, url="memory://", env={"OTEL_TRACES_EXPORTER": "consol"})
    assert result.returncode == 2
    assert "'consol' is not installed" in result.stderr


def test_a_worker_names_the_extra_that_tracing_needs(bank, without_extra):
    env = without_extra | {"OTEL_TRACES_EXPORTER": "console"}
    result = run_guild("worker", bank, url="memory://", env=env)
    assert result.returncode == 2
    assert install_hint("otel") in result.stderr


def test_a_turn_through_the_gateway_begins_its_trace_there(bank, redis_url, processes, collector):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{HOST}:{collector.server_port}", "GUILD_JWT_SECRET": None}
    worker = processes.worker(bank, url=redis_url, env=env | {"OTEL_SERVICE_NAME": "worker"}, ready=False)
    gateway = processes.start("gateway", bank, "--port", 0, url=redis_url, env=env)
    [listening] = gateway.wait_for_log("The gateway is listening")
    worker.wait_ready()
    chat = f"{listening['url']}/v1/chat?wait=true&user=alice"
    httpx.post(chat, json={"content": "hi"}, timeout=PATIENCE, trust_env=False).raise_for_status()
    assert [gateway.stop(), worker.stop()] == [0, 0]

    found = list(exported(collector))
    [root] = [span for service, span in found if service == "bank" and span.name == "create"]
    children = [(service, span.name) for service, span in found if span.parent_span_id == root.span_id]
    assert children == [("worker", "process user_proxy")]


async def test_a_trace_shows_each_attempt_of_a_step_and_the_compensation(spans):
    def charge():
        with trace.get_tracer("bank").start_as_current_span("call the bank"):
            pass
        raise ConnectionError(PRIVATE)

    async def script(state, message, ctx):
        await ctx.compensate("peer", Note(text=PRIVATE))
        await ctx.step(PRIVATE, charge, retry=Retry(2, delay=0), limit=("bank", PRIVATE))

    spec = guild_of(script, retries=0)
    spec = spec.model_validate({**dict(spec), "limits": {"bank": {"concurrency": 1}}})
    async with Guild.run(spec, "memory://") as guild:
        await guild.send("main", Go())
        await eventually(lambda: spans("process peer"))

    [handler], steps = spans("process main"), spans(f"step {charge.__qualname__}")
    assert [step.attributes["guild.attempt"] for step in steps] == [1, 2]
    for step, inner in zip(steps, spans("call the bank"), strict=True):
        assert (step.parent, inner.parent) == (handler.context, step.context)
        assert (step.attributes["guild.limit"], step.attributes["error.type"]) == ("bank", "ConnectionError")
    assert {span.context.trace_id for span in spans()} == {handler.context.trace_id}
    assert not any(PRIVATE in span.to_json() for span in spans())
