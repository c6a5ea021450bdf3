"""The small project that `covey init` writes."""

from importlib import resources
from pathlib import Path

from covey._agents.model import Model
from covey._errors import UsageError
from covey._files import write_atomically


def write_starter(folder: Path, model: Model | None) -> list[Path]:
    starter = resources.files("covey._demo") / "starter"
    files = {name: (starter / name).read_text("utf-8") for name in ("covey.toml", "tools.py")}
    for name in files:
        if (folder / name).exists():
            raise UsageError(f"{folder / name}: exists already. Choose another folder.")
    if model is not None:
        import tomlkit

        provider, _, name = model.name.partition(":")
        address = {"base_url": model.base_url} if model.base_url else {}
        table = tomlkit.dumps({"model": {"provider": provider, "model": name, **address}})
        text = files["covey.toml"]
        files["covey.toml"] = f"{table}\n{text[text.index('[[groups]]') :]}"
    for name, text in files.items():
        write_atomically(folder / name, text)
    return [folder / name for name in files]
