"""Reads results files of `run-benchmark` as a study's records.

Settings and parameters that differ between files are added to the scale's or the method's name, so
that only episodes with the same settings are paired.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec

from covey._errors import UsageError
from covey._files import read_text
from covey.lab._policy import DEFENCES, HOSPITAL, Scale
from covey.lab._study.figures import access_of, figures_of, model_of
from covey.lab._study.folder import MAX_BYTES, NOMINAL, Record, decode


class _Config(msgspec.Struct):
    coord_method: str
    scale: str
    injection_id: str = NOMINAL
    intensity: float = 0
    params: dict[str, Any] = {}


class _Episode(msgspec.Struct):
    seed: int
    metrics: dict[str, Any]


class _Results(msgspec.Struct):
    schema_version: Literal["0.2"]
    config: _Config
    episodes: list[_Episode]
    metadata: dict[str, Any] = {}


class _WholeConfig(msgspec.Struct):
    config: dict[str, Any]


def read_results(paths: Sequence[Path]) -> tuple[list[Record], list[str]]:
    """Return the files' episodes, and any warnings to show with their summary."""
    files, settings = [], []
    for path in paths:
        if path.is_dir():
            raise UsageError(f"{path}: is a folder. Give one study's folder, or results files.")
        text = read_text(path, max_bytes=MAX_BYTES)
        files.append(decode(text, _Results, path))
        settings.append(_settings(decode(text, _WholeConfig, path).config))
    configs = [each.config for each in files]
    methods = _distinct_names([c.coord_method for c in configs], [c.params for c in configs])
    scales = _distinct_names([c.scale for c in configs], settings)
    records: dict[tuple[str, str, str, float, int], Record] = {}
    for path, results, method, scale in zip(paths, files, methods, scales, strict=True):
        injected = results.config.injection_id, results.config.intensity
        for episode in results.episodes:
            if (place := (method, scale, *injected, episode.seed)) in records:
                raise UsageError(
                    f"{path}: {method} at {scale} with seed {episode.seed} is also in "
                    f"{records[place].key}. Leave one out."
                )
            try:
                found = figures_of(episode.metrics), model_of(episode.metrics)
                access = access_of(episode.metrics)
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                raise UsageError(
                    f"{path}: seed {episode.seed}: a metric is missing or malformed: {error}."
                ) from None
            records[place] = Record(str(path), *place, *found, access=access)
    environments = sorted({str(each.metadata.get("environment")) for each in files})
    mixed = f"The files come from {' and '.join(environments)}, so a seed's results may differ."
    return list(records.values()), [mixed] if environments[1:] else []


def _settings(config: Mapping[str, Any]) -> dict[str, Any]:
    config = {"domain_id": HOSPITAL, "warmup_steps": 0, **config}  # covey_lab_v0 had neither
    on = [name for name in DEFENCES if config.get(name)]
    names = [name for name in Scale.__struct_fields__ if name in config and name not in DEFENCES]
    defences = "all" if len(on) == len(DEFENCES) else "+".join(on) or "none"
    return {name: config[name] for name in names} | {"defences": defences}


def _distinct_names(names: Sequence[str], details: Sequence[Mapping[str, Any]]) -> list[str]:
    """Extend each name with the details in which it differs from others of the same name."""
    labels = []
    for name, own in zip(names, details, strict=True):
        namesakes = [theirs for other, theirs in zip(names, details, strict=True) if other == name]
        differing = [key for key in sorted(own) if any(n.get(key) != own[key] for n in namesakes)]
        labels.append(" ".join([name, *(f"{key}={own[key]}" for key in differing)]))
    return labels
