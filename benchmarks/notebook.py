"""What the notebook costs besides its model, which is scripted here. It needs Linux.

python benchmarks/notebook.py load     # a 100 MB table in each format, beside pandas
python benchmarks/notebook.py repair   # three failed cells after one that takes 20 s
"""

import argparse
import asyncio
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

# Each file, and how a person who knows it would read it.
FORMS = {
    "plain.csv": "pd.read_csv(path)",
    "windows.csv": "pd.read_csv(path, sep=';', decimal=',', encoding='cp1252')",
    "utf-16.txt": "pd.read_csv(path, sep='\\t', encoding='utf-16')",
    "with-notes.csv": "pd.read_csv(path, skiprows=2)",
    "packed.csv.gz": "pd.read_csv(path)",
    "records.json": "pd.read_json(path)",
    "lines.jsonl": "pd.read_json(path, lines=True)",
    "columns.parquet": "pd.read_parquet(path)",
}


def write(path, rows):
    import numpy as np
    import pandas as pd

    chance = np.random.default_rng(0)
    table = pd.DataFrame({"id": range(rows), "city": chance.choice(["Köln", "Oslo, NO"], rows)})
    table["customer"] = "c" + pd.Series(chance.integers(10**6, size=rows)).astype(str)
    for n in range(6):
        table[f"x{n}"] = chance.normal(size=rows).round(6)
    match path.name:
        case "windows.csv":
            table.to_csv(path, index=False, sep=";", decimal=",", encoding="cp1252")
        case "utf-16.txt":
            table.to_csv(path, index=False, sep="\t", encoding="utf-16")
        case "with-notes.csv":
            path.write_text(f"Sales\n\n{table.to_csv(index=False)}\nSource: the tills\n")
        case "packed.csv.gz":
            table.to_csv(path, index=False, compression={"method": "gzip", "compresslevel": 1})
        case "records.json" | "lines.jsonl":
            table.to_json(path, orient="records", lines=path.suffix == ".jsonl")
        case "columns.parquet":
            table.to_parquet(path)
        case _:
            table.to_csv(path, index=False)


def used():
    """The CPU seconds and the peak megabytes of this process, and of all under it."""
    cpu, memory = [], []
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        cpu.append(sum(process.cpu_times()[:2]))
        status = Path(f"/proc/{process.pid}/status").read_text()
        memory.append(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024)
    return [cpu[0], memory[0], sum(cpu), sum(memory)]


def measure(who, path):
    """In a process of its own: what has been used by the time that the table is loaded."""
    if who == "pandas":
        import pandas as pd

        eval(FORMS[path.name], {"pd": pd, "path": path})
        print(json.dumps(used()))
        return
    import covey
    from covey.testing import ModelError, ScriptedModel

    found = []

    def reply(request):
        found.append(used())
        return ModelError(status=400)

    out = path.with_name("n.ipynb")
    result = asyncio.run(
        covey.notebook.analyse(path, goal="?", out=out, model=ScriptedModel(reply))
    )
    assert found, result.error
    print(json.dumps(found[0]))


def least(who, path, repeats):
    line = [sys.executable, __file__, "measure", "--who", who, "--path", str(path)]
    runs = [json.loads(subprocess.check_output(line)) for _ in range(repeats)]
    return [min(figures) for figures in zip(*runs, strict=True)]


def load(megabytes, repeats, forms):
    """Each figure is less that for a table of 100 rows, which is the cost of starting up."""
    print("| File | pandas | covey's process | Ratios | With its kernel | Ratios |")
    print("|---|---|---|---|---|---|")
    for name in forms:
        with tempfile.TemporaryDirectory() as folder:
            # A packed file is sized as it is unpacked.
            write(trial := Path(folder, name.replace("packed.csv.gz", "plain.csv")), 200_000)
            rows = int(200_000 * megabytes * 1e6 / trial.stat().st_size)
            figures = {}
            for size in (100, rows):
                write(path := Path(folder, name), size)
                figures[size] = least("pandas", path, repeats)[:2] + least("covey", path, repeats)
        cpu, memory, *ours = (a - b for a, b in zip(figures[rows], figures[100], strict=True))
        cells = [name, f"{cpu:.2f} s, {memory:.0f} MB"]
        for seconds, peak in (ours[:2], ours[2:]):
            cells += [
                f"{seconds:.2f} s, {peak:.0f} MB",
                f"{seconds / cpu:.2f}, {peak / memory:.2f}",
            ]
        print(f"| {' | '.join(cells)} |", flush=True)


def repair(seconds):
    """The slow cell reports its runs through a file, so this goes without the sandbox."""
    import covey
    from covey.testing import ScriptedModel, call

    with tempfile.TemporaryDirectory() as folder:
        data, log = Path(folder, "t.csv"), Path(folder, "log")
        data.write_text("a,b\n1,2\n3,4\n")
        slow = f"import time\ntime.sleep({seconds})\ntotal = df.a.sum()\n"
        slow += f"with open({str(log)!r}, 'a') as log:\n    log.write('x')"
        versions = ["import os; os._exit(1)", "total = 0\ntotl", "answer = total\nprint(answer)"]
        scripts = {
            "planner": [*[call("complete_planning")] * 2, call("delegate_task", task="Add.")],
            "worker": [call("exec_code", code=slow), call("exec_code", code="1 / 0"), "It is 4."],
            "reflector": [
                *([call("update_code", code=c), call("exec_new_version")] for c in versions),
                *[call("complete_reflection")] * 2,
            ],
        }
        runs = []

        def reply(request):
            runs.append(len(log.read_text()) if log.exists() else 0)
            return scripts[request.agent][request.index]

        out, model = Path(folder, "n.ipynb"), ScriptedModel(reply)
        analysis = covey.notebook.analyse(data, goal="Sum?", out=out, model=model, sandbox=False)
        result = asyncio.run(analysis)
        failed = sum("error" in each.tool_call.output for each in result.trace.calls("run_cell"))
        print(
            f"{result.status}, with {failed} failed cells. Runs of the {seconds:g} s cell: "
            f"{runs[-1]} before the final run, {len(log.read_text())} with it."
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["load", "repair", "measure"])
    parser.add_argument("--megabytes", type=float, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--who", help=argparse.SUPPRESS)
    parser.add_argument("--path", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.what == "load":
        load(given.megabytes, given.repeats, given.only)
    elif given.what == "repair":
        repair(given.seconds)
    else:
        measure(given.who, given.path)
