"""What a user meets in an editor: importable types, docstrings, error codes and signatures."""

import ast
import doctest
import graphlib
import inspect
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import grimp
import public
import pytest

import covey
from covey.types import ErrorCode

SOURCE = Path(covey.__file__).parent
DOCS = Path(__file__).parent.parent / "docs"


def test_every_type_in_a_public_signature_can_be_imported():
    importable = {thing for _, thing in public.exported()}
    found = {cls.__name__: at for cls, at in public.types_in_signatures() if cls not in importable}
    assert found == {}


def own_nodes(node):
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            yield child
            yield from own_nodes(child)


def lacking(place, function):
    """What the function's docstring should say and does not. A constructor's is its class's."""
    owner, _, name = place.rpartition(".")
    cls = dict(public.exported()).get(owner)
    text = inspect.getdoc(cls if name == "__init__" else getattr(cls, name, function)) or ""
    if not text or (name == "__init__" and "Args:" not in text and function.__doc__):
        text = inspect.getdoc(function) or ""
    if not text:
        yield "a docstring"
        return
    signature = inspect.signature(function)
    for argument in signature.parameters:
        listed = rf"(?m)^ +(\w+, )*\*{{0,2}}{argument}(, \w+)*: "
        if argument not in ("self", "cls") and not re.search(listed, text):
            yield argument
    is_property = not inspect.isfunction(inspect.getattr_static(cls, name, function))
    gives = str(signature.return_annotation) not in ("None", "typing.NoReturn")
    if gives and not is_property and not re.search("Returns:|Yields:", text):
        yield "Returns"
    [definition] = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    if any(isinstance(node, ast.Raise) and node.exc for node in own_nodes(definition)):
        if "Raises:" not in text:
            yield "Raises"


def test_every_public_function_says_what_it_takes_gives_and_raises():
    found = {place: list(lacking(place, function)) for place, function in public.functions()}
    assert {place: gaps for place, gaps in found.items() if gaps} == {}


def test_the_examples_in_docstrings_run():
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for name, thing in public.exported():
        names = {"covey": covey, **vars(covey), **vars(sys.modules[thing.__module__])}
        for example in doctest.DocTestFinder().find(thing, name, globs=names):
            runner.run(example)
    assert (runner.failures, runner.tries > 15) == (0, True)


def codes_in_the_source():
    """Capitals that are given to a failure or a refusal, or to a name for its code."""
    makes = re.compile("(?i)failure|refus|problem|written|abort|give_up")
    for path in SOURCE.rglob("*.py"):
        if path.relative_to(SOURCE).parts[0] in ("lab", "audit", "_trace", "_checks"):
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            given = []
            if isinstance(node, ast.Call) and makes.search(ast.unparse(node.func)):
                given = node.args
            elif isinstance(node, ast.keyword) and node.arg == "code":
                given = [node.value]
            elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
                if node.targets[0].id in ("code", getattr(node.value, "value", None)):
                    given = [] if path.name == "_error_codes.py" else [node.value]
            elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]).endswith(" code)"):
                given = [node.value]
            elif isinstance(node, ast.FunctionDef) and node.name == "_code_of":
                given = node.body
            for value in (inner for each in given for inner in ast.walk(each)):
                if isinstance(value, ast.Constant) and re.fullmatch("[A-Z_]{3,}", str(value.value)):
                    yield value.value


def test_the_error_codes_are_those_in_use_and_each_is_documented():
    documented = re.findall(r"(?m)^\| `([A-Z_]+)` \|", (DOCS / "errors.md").read_text())
    assert set(codes_in_the_source()) == set(ErrorCode) == set(documented)


@pytest.mark.slow
def test_a_type_checker_sees_through_the_decorators(tmp_path):
    (tmp_path / "desk.py").write_text(
        textwrap.dedent("""
            import covey

            @covey.tool(side_effecting=True)
            def refund(charge_id: str, cents: int) -> bool:
                return True

            @covey.tool
            async def look_up(charge_id: str) -> int:
                return 1

            @covey.agent(tools=[refund])
            async def clerk(ctx: covey.Context, message: str) -> list[str]:
                return [message]

            async def main(ctx: covey.Context) -> None:
                paid: bool = refund("ch_1", 5)
                cents: int = await look_up("ch_1")
                said: list[str] = await clerk(ctx, "Hi")
                covey.Group("desk", covey.Pipeline(["clerk"]), [clerk])
                refund("ch_1", "five")  # wrong
                name: str = await look_up("ch_1")  # wrong
                await clerk(ctx, 5)  # wrong
        """)
    )
    command = [sys.executable, "-m", "mypy", "--strict", "desk.py"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    lines = (tmp_path / "desk.py").read_text().splitlines()
    wrong = [str(number) for number, line in enumerate(lines, 1) if line.endswith("# wrong")]
    assert re.findall(r"desk.py:(\d+): error", said) == wrong, said


def test_no_modules_import_each_other():
    """Type-only and function-level imports count. A package may import its own modules."""
    graph = grimp.build_graph("covey", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    graphlib.TopologicalSorter(imports).prepare()  # Raises CycleError, which names the cycle.
    assert len(imports) > 300
