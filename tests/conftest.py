import os
import sys

import hypothesis

# No library may report on the tests, and no test may use a key from the developer's shell.
os.environ.update(DO_NOT_TRACK="1", DEEPEVAL_TELEMETRY_OPT_OUT="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false")
for name in list(os.environ):
    if name.startswith(
        ("OPENAI_", "ANTHROPIC_", "GOOGLE_", "GEMINI_", "OLLAMA_", "AWS_", "AZURE_")
    ) or name.endswith("_API_KEY"):
        del os.environ[name]
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

# Tests start hundreds of interpreters. Without bytecode, each compiles every library anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# A property test tries the same examples each time, and does not fail for being slow.
hypothesis.settings.register_profile(
    "covey",
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("covey")

pytest_plugins = ["backends"]
