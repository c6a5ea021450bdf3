import os

# No library may report on the tests, and no test may use a key from the developer's shell.
os.environ.update(DO_NOT_TRACK="1", DEEPEVAL_TELEMETRY_OPT_OUT="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false")
for name in list(os.environ):
    if name.startswith(
        ("OPENAI_", "ANTHROPIC_", "GOOGLE_", "GEMINI_", "OLLAMA_", "AWS_", "AZURE_")
    ) or name.endswith("_API_KEY"):
        del os.environ[name]
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

pytest_plugins = ["backends"]
