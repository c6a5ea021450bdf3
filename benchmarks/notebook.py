"""What the notebook costs besides its model, which is scripted here. It needs Linux.

python benchmarks/notebook.py load     # a 100 MB table in each format, beside pandas
python benchmarks/notebook.py repair   # three failed cells after one that takes 20 s
"""

import argparse
import asyncio
import contextlib
import gzip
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
    "with-notes.csv": "pd.read_csv(path, skiprows=2, comment='S')",
    "packed.csv.gz": "pd.read_csv(path)",
    "records.json": "pd.read_json(path)",
    "lines.jsonl": "pd.read_json(path, lines=True)",
    "columns.parquet": "pd.read_parquet(path)",
}


def write(path, megabytes):
    """A block of rows, repeated until the file has that size; unpacked, if it is packed."""
    import numpy as np
    import pandas as pd

    chance = np.random.default_rng(0)

    def table(rows):
        made = pd.DataFrame({"id": range(rows), "city": chance.choice(["Köln", "Oslo, NO"], rows)})
        made["customer"] = "c" + pd.Series(chance.integers(10**6, size=rows)).astype(str)
        return made.assign(**{f"x{n}": chance.normal(size=rows).round(6) for n in range(6)})

    if path.suffix == ".parquet":  # it would pack repeated rows away
        table(int(megabytes * 16_000)).to_parquet(path)
        return
    block, start, end = table(20_000), "", ""
    if ".json" in path.name:
        body = block.to_json(orient="records", lines=path.suffix == ".jsonl")
        if path.suffix == ".json":
            start, body, end = "[", body[1:-1] + ",", block.head(1).to_json(orient="records")[1:]
    else:
        options = {"windows.csv": {"sep": ";", "decimal": ","}, "utf-16.txt": {"sep": "\t"}}
        header, body = block.to_csv(index=False, **options.get(path.name, {})).split("\n", 1)
        start = f"{header}\n"
    if path.name == "with-notes.csv":
        start, end = f"Sales\n\n{start}", "\nSource: the tills\n"
    encoding = {"windows.csv": "cp1252", "utf-16.txt": "utf-16"}.get(path.name, "utf-8")
    repeats = round(megabytes * 1e6 / len(body.encode(encoding)))
    content = (start + body * repeats + end).encode(encoding)
    path.write_bytes(gzip.compress(content, 1) if path.suffix == ".gz" else content)


def used():
    """CPU seconds and peak megabytes: of this process, then of it and all under it."""
    cpu, memory = [], []
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        cpu.append(sum(process.cpu_times()[:2]))
        status = Path(f"/proc/{process.pid}/status").read_text()
        memory.append(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024)
    return [cpu[0], memory[0], sum(cpu), sum(memory)]


def since(before):
    return [now - then for now, then in zip(used(), before, strict=True)]


def with_pandas(path):
    import pandas as pd

    before = used()
    eval(FORMS[path.name], {"pd": pd, "path": path})
    return since(before)[:2]


async def with_covey(path):
    """Inspect the file, load it in the sandbox and describe it, as a run does."""
    import charset_normalizer.api  # noqa: F401 - like pandas' import, this is not part of a load

    from covey.notebook._data import read_sources
    from covey.notebook._job import Job
    from covey.notebook._kernel_cache import KernelCache

    before = used()
    sources = read_sources([path], path.parent)
    inspection = since(before)
    limits = {"cell_timeout": 600, "memory_mb": 4096, "max_repairs": 0, "max_replans": 0}
    job = Job(sources=sources, out=str(path.with_name("n.ipynb")), sandbox=True, **limits)
    with contextlib.closing(KernelCache(job)) as kernels:
        kernel = await kernels.fresh()
        await kernel.execute("import pandas as pd; pd.DataFrame({'a': ['b']})")
        before = used()
        done = await kernel.execute(f"df = {job.tables['df']}\ndf.head()")
        assert done.error is None, done.error
        await kernel.ask("describe", dict, wanted=["df"], tables=["df"])
        await kernel.ask("inspect_table", list, name="df")
        return [a + b for a, b in zip(inspection, since(before), strict=True)]


def least(who, path, repeats):
    """Each run is in a new process, as a peak of memory cannot be reset."""
    line = [sys.executable, __file__, "measure", "--who", who, "--path", str(path)]
    runs = [json.loads(subprocess.check_output(line)) for _ in range(repeats)]
    return [min(figures) for figures in zip(*runs, strict=True)]


def load(megabytes, repeats, forms):
    print("| File | pandas | covey's process | Ratios | With its kernel | Ratios |")
    print("|---|---|---|---|---|---|")
    for name in forms:
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, name), megabytes)
            (cpu, memory), ours = least("pandas", path, repeats), least("covey", path, repeats)
        cells = [name, f"{cpu:.2f} s, {memory:.0f} MB"]
        for seconds, peak in (ours[:2], ours[2:]):
            ratios = f"{seconds / cpu:.2f}, {peak / memory:.2f}"
            cells += [f"{seconds:.2f} s, {peak:.0f} MB", ratios]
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
    elif given.who == "pandas":
        print(json.dumps(with_pandas(given.path)))
    else:
        print(json.dumps(asyncio.run(with_covey(given.path))))
