"""Drive real frameworks through the scenarios, and keep what their instrumentation records.

    python record.py FOLDER [SETUP...]

It writes FOLDER/SETUP/SCENARIO.jsonl as a collector's file exporter would: a line of OTLP spans,
and one of log records if there are any. The model is scripted, and nothing leaves the machine.
"""

import asyncio
import base64
import json
import logging
import os
import subprocess
import sys
import warnings
from pathlib import Path

import scripted
from desks import SETUPS
from scenarios import SCENARIOS


def otlp_json(message):
    from google.protobuf.json_format import MessageToDict

    def with_hex_ids(record):
        for key in record.keys() & {"traceId", "spanId", "parentSpanId"}:
            record[key] = base64.b64decode(record[key]).hex()
        return record

    return json.dumps(json.loads(json.dumps(MessageToDict(message)), object_hook=with_hex_ids))


def record(name, folder):
    from opentelemetry import _logs, trace
    from opentelemetry.exporter.otlp.proto.common._log_encoder import encode_logs
    from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
    from opentelemetry.sdk._logs import LoggerProvider, export
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    os.environ.update(
        OPENAI_BASE_URL=scripted.serve(),
        OPENAI_API_KEY="scripted",
        LANGSMITH_TRACING="false",
        AWS_EC2_METADATA_DISABLED="true",
        NO_PROXY="127.0.0.1",
    )
    warnings.simplefilter("ignore")
    logging.disable()
    spans, logs = InMemorySpanExporter(), export.InMemoryLogRecordExporter()
    tracers, loggers = TracerProvider(), LoggerProvider()
    tracers.add_span_processor(SimpleSpanProcessor(spans))
    loggers.add_log_record_processor(export.SimpleLogRecordProcessor(logs))
    trace.set_tracer_provider(tracers)
    _logs.set_logger_provider(loggers)
    desk, instrument, shapes = SETUPS[name]
    if instrument:
        instrument()

    async def every_scenario():
        for label, scenario in SCENARIOS.items():
            if scenario.shape not in shapes:
                continue
            scripted.play(scenario)
            await desk(scenario)
            if scripted.unplayed():
                sys.exit(f"{name} ended {label} before its script did: {scripted.unplayed()}")
            lines = [otlp_json(encode_spans(spans.get_finished_spans()))]
            if records := logs.get_finished_logs():
                lines.append(otlp_json(encode_logs(records)))
            (folder / f"{label}.jsonl").write_text("\n".join(lines) + "\n")
            spans.clear()
            logs.clear()

    folder.mkdir(parents=True, exist_ok=True)
    asyncio.run(every_scenario())


if __name__ == "__main__":
    _, target, *names = sys.argv
    if len(names) == 1:
        record(names[0], Path(target, names[0]))
    else:  # instrumentation is global, so each set-up has a process of its own
        for each in names or SETUPS:
            subprocess.run([sys.executable, __file__, target, each], check=True)
