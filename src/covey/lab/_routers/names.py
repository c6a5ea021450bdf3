"""The routers by name."""

from collections.abc import Callable

from covey.lab._routers.base import GridRouter
from covey.lab._routers.pibt import Pibt
from covey.lab._routers.trivial import Trivial
from covey.lab._routers.whca import Whca

ROUTERS: dict[str, Callable[..., GridRouter]] = {"trivial": Trivial, "whca": Whca, "pibt": Pibt}
