"""Score a model's notebooks on tasks whose answers are known.

python benchmarks/notebook_score.py FOLDER --model provider:name --out results

FOLDER has questions, as InfiAgent-DABench lays them out, or prediction tasks, or both:

    *questions.jsonl   id, question, file_name, and optionally constraints and format
    *labels.jsonl      id, and common_answers: pairs of a name and a value
    *tables/           the files that the questions name
    TASK/              train.csv and test.csv; optionally sample_submission.csv, goal.txt, and
                       solution.csv, which has the ids and the true values. The model never sees it.
"""

import argparse
import asyncio
import dataclasses
import json
import math
import re
import sys
from pathlib import Path

import pandas as pd

import covey

_ANSWER = re.compile(r"@(\w+)\[((?:[^\[\]]|\[[^\[\]]*\])*)\]")
_REPAIRS = ("exec_new_version", "replace_cell")


@dataclasses.dataclass
class Task:
    """A question has `answers`; a prediction has a `folder`."""

    name: str
    goal: str
    data: list[Path]
    answers: list[list[str]] | None = None
    folder: Path | None = None


def read_tasks(folder):
    tasks = []
    for path in sorted(folder.glob("*questions.jsonl")):
        prefix = path.name.removesuffix("questions.jsonl")
        labels = dict(read_lines(folder / f"{prefix}labels.jsonl", "id", "common_answers"))
        for key, text, file, *more in read_lines(
            path, "id", "question", "file_name", optional=("constraints", "format")
        ):
            if not labels.get(key):
                raise covey.UsageError(f"{path}: the question {key} has no label.")
            form = more[1] or " ".join(f"@{name}[value]" for name, _ in labels[key])
            goal = "\n".join([text, more[0], f"Give the final answer in this form: {form}"])
            name = re.sub(r"[^\w-]", "_", f"{prefix}{key}")
            tasks.append(Task(name, goal, [folder / f"{prefix}tables" / file], labels[key]))
    for task in sorted(train.parent for train in folder.glob("*/train.csv")):
        if not (task / "test.csv").exists() or task.name.endswith("tables"):
            continue
        given = (task / "goal.txt").read_text() if (task / "goal.txt").exists() else ""
        goal = given.strip() or "Predict the column of train.csv that test.csv lacks."
        data = [task / name for name in ("train.csv", "test.csv", "sample_submission.csv")]
        goal += "\nWrite the predictions for test.csv, with its ids, to submission.csv."
        tasks.append(Task(task.name, goal, [each for each in data if each.exists()], folder=task))
    if not tasks:
        raise covey.UsageError(f"{folder}: has no *questions.jsonl, and no TASK/train.csv.")
    return tasks


def read_lines(path, *keys, optional=()):
    if not path.is_file():
        raise covey.UsageError(f"{path}: there is no such file.")
    for number, line in enumerate(path.read_text("utf-8-sig").split("\n"), 1):
        try:
            if line.strip():
                record = json.loads(line)
                yield [*(record[key] for key in keys), *(record.get(k) or "" for k in optional)]
        except (ValueError, KeyError, TypeError):
            raise covey.UsageError(
                f"{path}: line {number} must be a JSON object with {', '.join(keys)}."
            ) from None


def is_right(text, answers):
    """Every part must be right. Of values given under one name, the last ones count."""
    given = _ANSWER.findall(text)
    for name in {name for name, _ in answers}:
        due = [str(value) for each, value in answers if each == name]
        said = [value for each, value in given if each == name][-len(due) :]
        if not all(any(is_same(a, b) for a in said) for b in due):
            return False
    return True


def is_same(said, due):
    said, due = (text.strip().strip("\"'") for text in (said, due))
    try:
        return said == due or math.isclose(float(said), float(due), abs_tol=1e-6)
    except ValueError:
        return False


def judge_submission(path, folder):
    """Checked here afresh, so that the score does not rest on the notebook's own check."""
    try:
        made = pd.read_csv(path)
    except (OSError, ValueError):
        return {"valid": False}
    test = pd.read_csv(folder / "test.csv")
    sample, solution = folder / "sample_submission.csv", folder / "solution.csv"
    form = next((pd.read_csv(each) for each in (sample, solution) if each.exists()), None)
    valid = len(made) == len(test) and not made.isna().any(axis=None)
    if valid and form is not None:
        key = form.columns[0]
        valid = list(made.columns) == list(form.columns)
        valid = valid and (key not in test or set(made[key]) == set(test[key]))
    if not (valid and solution.exists()):
        return {"valid": valid}
    truth = pd.read_csv(solution)
    key, target = truth.columns[0], truth.columns[-1]
    guess = made[target]
    if key != target:
        guess = truth[key].map(dict(zip(made[key], guess, strict=True)))
    if truth[target].dtype.kind == "f" or guess.dtype.kind == "f":
        errors = pd.to_numeric(guess, errors="coerce") - pd.to_numeric(
            truth[target], errors="coerce"
        )
        return {"valid": True, "rmse": float((errors**2).mean(skipna=False) ** 0.5)}
    return {"valid": True, "accuracy": float((guess == truth[target]).mean())}


async def attempt(task, model, out, **options):
    notebook = out / f"{task.name}.ipynb"
    row = {"task": task.name, "repairs": 0, "tokens": 0, "cost": 0.0}
    row |= {"right": False} if task.answers else {"valid": False}
    try:
        result = await covey.notebook.analyse(
            task.data, goal=task.goal, out=notebook, model=model, **options
        )
    except covey.UsageError as error:
        return row | {"error": str(error)}
    used = result.total_usage
    row |= {"tokens": used.tokens, "cost": used.cost}
    if result.responses:
        steps = covey.RolePorts.fit([result]).explain(result).steps
        row["repairs"] = sum(step.action in _REPAIRS for step in steps)
    if result.error:
        return row | {"error": str(result.error)}
    if task.answers:
        # What follows the answer may quote other roles.
        answer = result.output.rpartition(f"\n\nWrote {out.resolve()}")[0]
        return row | {"right": is_right(answer, task.answers), "answer": answer}
    return row | judge_submission(out / f"{task.name}_files" / "submission.csv", task.folder)


def score(tasks, model, out, **options):
    """Try each task once. A run that fails counts as wrong, or as no valid submission."""
    out.mkdir(parents=True, exist_ok=True)
    rows = []
    with (out / "results.jsonl").open("w") as file:
        for task in tasks:
            rows.append(asyncio.run(attempt(task, model, out, **options)))
            for stream in (file, sys.stderr):
                print(json.dumps(rows[-1]), file=stream, flush=True)
    right = [row["right"] for row in rows if "right" in row]
    valid = [row["valid"] for row in rows if "valid" in row]
    return {
        "model": getattr(model, "name", model),
        "questions": len(right),
        "share_right": sum(right) / len(right) if right else None,
        "predictions": len(valid),
        "valid_submissions": sum(valid),
        "failed_runs": sum("error" in row for row in rows),
        "repairs": sum(row["repairs"] for row in rows),
        "tokens": sum(row["tokens"] for row in rows),
        "cost": sum(row["cost"] for row in rows) or None,  # None: the model has no known price
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", required=True, help="As provider:name.")
    parser.add_argument("--base-url", help="Where the model is served.")
    parser.add_argument(
        "--prices",
        type=float,
        nargs=2,
        metavar=("IN", "OUT"),
        default=(None, None),
        help="US dollars for a million tokens, if they are not built in.",
    )
    parser.add_argument("--out", type=Path, required=True, help="For notebooks and results.jsonl.")
    parser.add_argument("--first", type=int, help="Try only this many tasks.")
    parser.add_argument("--no-sandbox", action="store_true")
    given = parser.parse_args()
    try:
        prices = dict(zip(("input_price", "output_price"), given.prices, strict=True))
        model = covey.Model(given.model, base_url=given.base_url, **prices)
        tasks = read_tasks(given.folder)[: given.first]
    except covey.UsageError as error:
        parser.error(str(error))
    print(json.dumps(score(tasks, model, given.out, sandbox=not given.no_sandbox), indent=2))


if __name__ == "__main__":
    main()
