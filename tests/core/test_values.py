"""A value crosses the boundary once, and arrives as its author meant: live, and on resume."""

import asyncio
import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import inspect
import itertools
import json
import math
import subprocess
import sys
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
import pandas as pd
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import alone
from typing_extensions import TypedDict

import covey
from covey.testing import ScriptedModel, call
from covey.types import ToolRequest

validations = collections.Counter()


def hundredfold(amount):
    validations["cents"] += 1
    return amount * 100


Cents = Annotated[int, pydantic.AfterValidator(hundredfold)]


class Price(pydantic.BaseModel):
    amount: Cents
    note: str | None = None


class Aliased(pydantic.BaseModel):
    name: str = pydantic.Field(validation_alias="in", serialization_alias="out")
    token: pydantic.SecretStr = pydantic.SecretStr("none")
    hidden: int = pydantic.Field(0, exclude=True)
    _length: int = 0

    def model_post_init(self, _):
        self._length += len(self.name)

    @pydantic.field_serializer("name")
    def shout(self, name):
        return f"{name}!"


class Strict(pydantic.BaseModel, strict=True, extra="allow"):
    day: datetime.date


@pydantic.dataclasses.dataclass
class Checked:
    size: int

    @pydantic.field_validator("size")
    @classmethod
    def double(cls, size):
        return size * 2


@dataclasses.dataclass
class Doubled:
    size: int
    tags: list[str] = dataclasses.field(default_factory=list)

    def __post_init__(self):
        self.size *= 2


class Shifted(msgspec.Struct, rename="camel"):
    first_place: int
    rest: int | msgspec.UnsetType = msgspec.UNSET

    def __post_init__(self):
        self.first_place += 1


@dataclasses.dataclass
class Cat:
    lives: int


@dataclasses.dataclass
class Dog:
    tricks: list[str]


class Row(TypedDict, total=False):
    cost: Cents
    name: str


class Point(NamedTuple):
    x: float
    y: float


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


def record(optional=(), **fields):
    return st.fixed_dictionaries(fields, optional=dict(optional))


whole = st.integers(-(10**25), 10**25) | st.integers(-9, 9)
small = st.integers(-999, 999)
real = st.floats(allow_nan=False, allow_infinity=False)
text = st.text(max_size=6)
days = st.dates().map(str)
# An annotation, JSON that may fit it, and whether pydantic is its library.
LEAVES = [
    (int, whole | st.just("7") | st.just(2.0) | st.just(2.5), False),
    (float, real | small | st.sampled_from(["inf", "-inf", "nan", "1e3"]), False),
    (str, text | small, False),
    (bool, st.booleans() | st.sampled_from([0, "true"]), False),
    (decimal.Decimal, st.decimals(places=2, allow_nan=False, allow_infinity=False).map(str), False),
    (datetime.date, days, False),
    (datetime.datetime, st.datetimes().map(lambda d: f"{d.isoformat()}+02:00"), False),
    (uuid.UUID, st.uuids().map(str), False),
    (Literal["a", 1], st.sampled_from(["a", 1, "b"]), False),
    (Colour, st.sampled_from(["red", "blue", "green"]), False),
    (set[int], st.lists(small, max_size=3), False),
    (dict[int, str], st.dictionaries(small.map(str), text, max_size=2), False),
    (Point, st.lists(real, min_size=2, max_size=2), False),
    (Doubled, record({"tags": st.lists(text, max_size=2)}, size=small), False),
    (Shifted, record({"rest": small}, firstPlace=small), False),
    (Cents, small, True),
    (Price, record({"note": st.none() | text}, amount=whole), True),
    (Aliased, record({"token": text, "hidden": small}, **{"in": text}), True),
    (Strict, record({"more": text}, day=days), True),
    (Checked, record(size=small), True),
    (Row, record({"cost": small, "name": text}), True),
    (Cat | Dog, record(lives=small) | record(tricks=st.lists(text, max_size=2)), True),
    (pydantic.RootModel[list[Cents]], st.lists(small, max_size=2), True),
    (pydantic.HttpUrl, st.sampled_from(["https://example.com", "nonsense"]), True),
    (Annotated[float, pydantic.Field(gt=0)], real | st.just("inf"), True),
    (Annotated[list[str], pydantic.BeforeValidator(lambda s: str(s).split(","))], text, True),
]


def nested(inner):
    def wrap(way, kind):
        annotation, values, by_pydantic = kind
        return (
            (list[annotation], st.lists(values, max_size=2), by_pydantic),
            (dict[str, annotation], st.dictionaries(text, values, max_size=2), by_pydantic),
            (annotation | None, st.none() | values, by_pydantic),
            (tuple[annotation, int], st.tuples(values, small).map(list), by_pydantic),
        )[way]

    return st.builds(wrap, st.integers(0, 3), inner)


KINDS = st.recursive(st.sampled_from(LEAVES), nested, max_leaves=2)


def directly(annotation, data, by_pydantic):
    if by_pydantic:
        return pydantic.TypeAdapter(annotation).validate_json(json.dumps(data))
    return msgspec.json.decode(json.dumps(data), type=annotation, strict=False)


def anatomy(value):
    """All that tells two values apart, also where `==` would not."""
    if isinstance(value, pydantic.BaseModel):
        state = [vars(value), value.model_fields_set, value.model_extra]
        return type(value), anatomy([*state, value.__pydantic_private__])
    if dataclasses.is_dataclass(value):
        return type(value), anatomy(vars(value))
    if isinstance(value, dict):
        return {key: anatomy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [anatomy(item) for item in value]
    return type(value), repr(value) if isinstance(value, float) else value


def told(tools, *calls):
    """What a model reads after it makes these calls."""
    heard = []

    def script(request):
        heard[:] = [message.text for message in request.messages if message.role == "tool"]
        return "done" if heard else list(calls)

    asyncio.run(alone(covey.Agent("a", model=ScriptedModel(script), tools=tools)).run("go"))
    return heard


@settings(max_examples=250)
@given(st.lists(KINDS, min_size=1, max_size=3), st.booleans(), st.data())
def test_a_tool_gets_what_its_validator_gives_live_and_replayed(kinds, approval, data):
    sent = {f"p{n}": data.draw(values) for n, (_, values, _) in enumerate(kinds)}
    try:
        expected = {n: directly(k[0], sent[n], k[2]) for n, k in zip(sent, kinds, strict=True)}
    except (ValueError, msgspec.ValidationError):
        expected = None
    received = []

    async def body(**arguments):
        received.append(arguments)
        return "ok"

    body.__signature__ = inspect.Signature(
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=kind[0])
        for name, kind in zip(sent, kinds, strict=True)
    )
    tool = covey.tool(body, side_effecting=True, approval=approval)
    model = ScriptedModel([ToolRequest("body", json.dumps(sent)), "done"])
    group = alone(covey.Agent("a", model=model, tools=[tool]))

    async def run():
        result = await group.run("go", run_id="r")
        return await group.approve("r") if result.pending else result

    assert asyncio.run(run()).output == "done"
    assert anatomy(received) == anatomy([] if expected is None else [expected])


@settings(max_examples=150)
@given(KINDS, st.data())
def test_a_typed_answer_is_what_its_validator_gives_live_and_stored(kind, data):
    annotation, values, by_pydantic = kind
    sent = data.draw(values)
    try:
        expected = directly(annotation, sent, by_pydantic)
    except (ValueError, msgspec.ValidationError):
        return
    if annotation is str:
        return
    group = alone(covey.Agent("a", model=ScriptedModel([json.dumps(sent)]), output=annotation))

    async def run():
        return await group.run("go", run_id="r"), await group.result("r")

    for result in asyncio.run(run()):
        assert anatomy([result.output, result.responses[0].output]) == anatomy([expected] * 2)


class Order(pydantic.BaseModel):
    price: Price
    id: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)


def test_each_value_is_validated_once_across_a_resume(on):
    paid, seen = [], []

    @covey.tool(side_effecting=True, approval=True)
    def pay(order: Order) -> Cents:
        paid.append(order)
        return 7

    @covey.tool
    def quote() -> Price:
        return Price(amount=3)

    @covey.agent(tools=[pay, quote])
    async def clerk(ctx, message) -> Price:
        price = await ctx.call(quote)
        seen.append(price.amount)
        seen.append(await ctx.call(pay, order={"price": {"amount": 5}}))
        return price

    validations.clear()
    group = on.group(covey.Pipeline(["clerk"]), [clerk])
    shown = on.run(group, group.run("go", run_id="r")).pending[0].arguments["order"]
    result = on.run(group, group.approve("r"))
    assert [(order.price.amount, str(order.id)) for order in paid] == [(500, shown["id"])]
    assert (set(seen), result.output.amount) == ({300, 700}, 300)
    # Temporal may replay a workflow at any time, and its validators with it.
    assert validations["cents"] == 3 or "temporal" in on.place


def test_an_effect_that_is_repeated_gets_the_same_arguments():
    got = []

    @covey.tool(side_effecting=True, idempotent=True)
    def pay(price: Price) -> str:
        got.append((price.amount, price.model_fields_set.copy()))
        price.amount = 0
        if len(got) == 1:
            raise ConnectionError
        return "paid"

    assert told([pay], call("pay", price={"amount": 5})) == ["paid"]
    assert got == [(500, {"amount"})] * 2


def test_odd_numbers_keep_their_meaning():
    def exact(amount: decimal.Decimal) -> str:
        return str(amount)

    def ratios() -> list[float]:
        return [math.inf, math.nan, -0.0]

    digits = "0.12345678901234567890123"
    calls = ToolRequest("exact", f'{{"amount": {digits}}}'), call("ratios")
    assert told([exact, ratios], *calls) == [digits, '["Infinity",null,-0.0]']

    @covey.agent(tools=[ratios])
    async def reader(ctx, message) -> str:
        return repr(await ctx.call(ratios))

    assert asyncio.run(alone(reader).run("go")).output == "[inf, nan, -0.0]"


SALES = pd.DataFrame(
    {
        "city": ["Oslo", "Lima"],
        "sold": [1.0, None],
        "day": pd.to_datetime(["2025-03-01", None]),
    }
)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (SALES[["city"]], [{"city": "Oslo"}, {"city": "Lima"}]),
        (SALES.set_index("city")["sold"], {"Oslo": 1.0, "Lima": None}),
        (SALES.set_index("city")[["day"]][:1], [{"city": "Oslo", "day": "2025-03-01T00:00:00"}]),
        (SALES.to_dict("records")[1], {"city": "Lima", "sold": None, "day": None}),
        (SALES.groupby("day")["sold"].sum(), {"2025-03-01T00:00:00": 1.0}),
        (SALES.groupby(["city", "sold"]).size(), [{"city": "Oslo", "sold": 1.0, "value": 1}]),
        (SALES[:1].groupby("city").agg({"sold": ["min"]}), [{"city": "Oslo", "sold, min": 1.0}]),
        (pd.Series([4, 5]), [4, 5]),
        ({np.int64(1): np.float32(0.5), ("a", 2): np.bool_(True)}, {"1": 0.5, "a, 2": True}),
        (np.array([(1, 2.5)], dtype=[("n", "i4"), ("x", "f8")]), [{"n": 1, "x": 2.5}]),
        (np.array(["2025-03-01"], dtype="datetime64[D]"), ["2025-03-01"]),
    ],
)
def test_tables_reach_the_model_with_their_labels(value, expected):
    def look() -> pd.DataFrame | np.ndarray:
        return value

    assert json.loads(told([look], call("look"))[0]) == expected


def orders(status: str, tenant: str, db: "OnlyForTypeCheckers" = None) -> str:  # noqa: F821
    """List orders."""
    return f"{status} of {tenant}"


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class Counted:
    def __init__(self, function):
        functools.update_wrapper(self, function)

    def __call__(self, *args, **kwargs):
        return self.__wrapped__(*args, **kwargs)


@dataclasses.dataclass
class Shop:
    tenant: str

    def __call__(self, status: str) -> str:
        """List orders."""
        return orders(status, self.tenant)

    def plain(self, status: str) -> str:
        """List orders."""
        return self(status)

    @covey.tool
    async def decorated(self: "Shop", status: str) -> str:
        """List orders."""
        return self(status)

    @classmethod
    @covey.tool
    def of_class(cls, status: str) -> str:
        """List orders."""
        return cls("north")(status)


async def north(status: str, /, *_: Any, **__: Any) -> str:
    """List orders."""
    return orders(status, "north")


BOUND = functools.partial(orders, tenant="north", db=object())
CALLABLES = [
    ("orders", BOUND),
    ("orders", functools.partial(logged(functools.partial(orders, db=1)), tenant="north")),
    ("Shop", Shop("north")),
    ("plain", Shop("north").plain),
    ("plain", functools.partial(Shop.plain, Shop("north"))),
    ("plain", functools.cache(logged(Shop("north").plain))),
    ("decorated", Shop("north").decorated),
    ("of_class", Shop.of_class),
    ("north", logged(north)),
    ("north", Counted(north)),
]


@pytest.mark.parametrize(("name", "given"), CALLABLES)
def test_any_callable_is_a_tool_and_what_is_bound_stays_bound(name, given):
    tool = given if isinstance(given, covey.types.Tool) else covey.tool(given)
    assert (tool.name, tool.description) == (name, "List orders.")
    assert tool.schema["properties"] == {"status": {"type": "string"}}
    first, second = told([tool], call(name, status="open"), call(name, status="x", tenant="south"))
    assert first == "open of north"
    assert 'no argument "tenant"' in second


def test_binding_an_argument_keeps_a_tools_guards():
    @covey.tool(side_effecting=True, approval=True, key=["tenant", "item"])
    def buy(item: str, tenant: str) -> str:
        return item

    model = ScriptedModel([call("buy", item="tea")])
    agent = covey.Agent("a", model=model, tools=[functools.partial(buy, tenant="north")])
    assert asyncio.run(alone(agent).run("go")).pending[0].arguments == {"item": "tea"}


def test_a_method_without_its_object_is_refused():
    with pytest.raises(covey.UsageError, match="Take it from an instance"):
        covey.Agent("a", model=ScriptedModel([]), tools=[Shop.decorated])


def test_defaults_are_pythons_own():
    numbers = itertools.count()

    def ship(
        cost: Cents = 5,
        where: Path = Path("here"),
        count: int = pydantic.Field(1, gt=0, description="How many."),
        number: int = pydantic.Field(default_factory=lambda: next(numbers)),
    ) -> str:
        return f"{cost} {where.name} {count} {number}"

    assert covey.tool(ship).schema["properties"]["count"]["description"] == "How many."
    first, second = told([ship], call("ship"), call("ship", count=0))
    assert (first, "greater than 0" in second) == ("5 here 1 0", True)


def test_two_classes_with_one_name_keep_their_own_schemas():
    mine, yours = (dataclasses.make_dataclass("Item", [(name, int)]) for name in ("a", "b"))

    def swap(give: list[mine], take: list[yours]) -> None: ...

    schema = covey.tool(swap).schema
    names = [each["items"]["$ref"].rpartition("/")[2] for each in schema["properties"].values()]
    assert [schema["$defs"][name]["required"] for name in names] == [["a"], ["b"]]


WITH_SETS = """
import asyncio, dataclasses, enum, typing, covey, msgspec, pydantic

WORDS = frozenset(["north", "south", "east", "west", "up"])
Way = enum.Enum("Way", sorted(WORDS))

class Model(pydantic.BaseModel, frozen=True):
    tags: frozenset[str] = frozenset()
    to: str = ""

    @pydantic.computed_field
    def is_up(self) -> bool:
        return bool(self.tags & {"up"})

class Outer(pydantic.BaseModel):
    ways: set[Way]
    inner: list[Model]

@dataclasses.dataclass(frozen=True)
class Record:
    tags: frozenset[str]

class Struct(msgspec.Struct, frozen=True):
    tags: frozenset[str]

VALUES = [
    (Model, Model(tags=frozenset(), to="a")),
    (Model, Model(tags=WORDS)),
    (Outer, Outer(ways=set(Way), inner=[Model(tags=WORDS)])),
    (Struct, Struct(WORDS)),
    (set[Record], {Record(WORDS - {word}) for word in WORDS}),
    (dict[int, set[str]], {1: set(WORDS)}),
    (list[str], WORDS),
]
for declared, value in VALUES:
    for kind in (declared, typing.Any):
        @covey.tool(side_effecting=True)
        def send(ctx: covey.Context, what: kind) -> str:
            return ctx.idempotency_key

        @covey.agent(tools=[send])
        async def a(ctx, message) -> tuple[str, kind]:
            return await ctx.call(send, what=value), value

        group = covey.Group("g", covey.Pipeline(["a"]), [a])
        result = asyncio.run(group.run("go", run_id="r"))
        assert result.status == "completed", result.error
        print(result.text, covey.sim.simulate(group, "go", seeds=2).digest)
"""


def test_a_value_with_a_set_has_one_key_and_one_record_in_every_process():
    first, second = (
        subprocess.check_output([sys.executable, "-c", WITH_SETS], env={"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first.splitlines() == second.splitlines()
    assert first.count(b'["east","north","south","up","west"]') == 10
