"""`covey lab train`, for both trainable methods."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from covey._errors import UsageError, require_choice, require_number
from covey._files import write_atomically
from covey.lab._benchmark import split_params
from covey.lab._knobs import Knobs
from covey.lab._learning.evolution import evolve
from covey.lab._learning.extra import lacking_marl
from covey.lab._policy import Count, Policy, Scale
from covey.lab._routers.names import find_router
from covey.lab._scenario import Scenario

Bar = Callable[[str, int], contextlib.AbstractContextManager[Callable[[int], None]]]


def train(
    method: str,
    out: Path,
    *,
    scale: str,
    seed: int,
    params: Mapping[str, Any],
    policy: Policy,
    bar: Bar,
) -> str:
    """Train a method, and return the parameter that loads the result, as NAME=PATH."""
    require_choice("The method to train", method, ["group_evolving_study", "marl_ppo"])
    settings, given = split_params(params)
    scenario, knobs = Scenario(policy, scale, settings), Knobs(f"Training {method}", given)
    if method == "marl_ppo" and (error := lacking_marl()):
        raise error
    if method == "marl_ppo":
        sizes = {"timesteps": knobs.get("timesteps", 100_000, int)}
    else:
        defaults = {"generations": 8, "population": 12, "episodes": 8, "held_out": 16, "jobs": 1}
        sizes = {name: knobs.get(name, value, Count) for name, value in defaults.items()}
    make_router = find_router(knobs.get("router", "trivial", str), knobs)
    knobs.refuse_unused(also_known=Scale.__struct_fields__)
    for name, size in sizes.items():
        require_number(name, size, least={"population": 3, "timesteps": 0}.get(name, 1))
    if any((out / name).exists() for name in ("model.zip", "best.json")):
        raise UsageError(f"{out}: already holds a trained model. Choose another folder.")
    # Written first, so that a folder that cannot be written is found before the training.
    asked = {"method": method, "scale": scale, "seed": seed, **settings, **given, **sizes}
    write_atomically(out / "training.json", msgspec.json.encode(asked) + b"\n")
    if method == "marl_ppo":
        from covey.lab._learning.ppo_training import train_ppo

        with bar("Choices", sizes["timesteps"]) as report:
            model = train_ppo(scenario, make_router, out, seed=seed, on_progress=report, **sizes)
        return f"model_path={model}"
    with bar("Generations", sizes["generations"]) as report:
        best = evolve(scenario, make_router, out, seed=seed, on_progress=report, **sizes)
    return f"checkpoint={best}"
