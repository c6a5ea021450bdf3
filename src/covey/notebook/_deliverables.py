"""Reading from the goal and the data's names which files are due, and which table is the test."""

import re
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

from covey._errors import UsageError
from covey.notebook._data import unpacked_name
from covey.notebook._inside.predictions import TABLE_SUFFIXES
from covey.notebook._job import Deliverables, Source
from covey.notebook._plan import kind_of

_SUFFIX = (
    r"\.(?:csv|tsv|txt|jsonl?|xlsx|parquet|feather|png|jpe?g|svg|pdf|gif|html|md|tex|xml|ya?ml"
    r"|pkl|pickle|joblib|np[yz]|sqlite3?|db|duckdb|zip|tar|xls|xlsm|ods|docx|pptx|rtf|htm|toml"
    r"|ndjson|geojson|gpkg|arrow|orc|h5|hdf5|onnx|pth?|keras|safetensors|webp|tiff?|eps|mp4|wav"
    r"|py|sql)(?:\.gz)?"
)
# In quotes, a name may have spaces.
_FILE = re.compile(
    rf"""(?<!\w)["'`\u201c\u2018](\w[\w ()./-]{{0,100}}{_SUFFIX})["'`\u201d\u2019]"""
    rf"|(?<![\w*./~-])([\w./~-]{{0,200}}\w{_SUFFIX})(?![a-z0-9_]|\(\))",
    re.IGNORECASE,
)
_EMPHASIS = re.compile(r"(?<![\w*])(\*{1,3}|_{1,3})(\w\S{0,200}?)\1(?![\w*])")
# Chinese and Japanese put no spaces around a name in Latin letters.
_LETTER = r"[^\W\u3040-\u9fff]"
_WORDS_BEFORE = re.compile(r"^.*[\u3040-\u9fff](?=[A-Za-z][\w/-]*\.)")
_SAMPLE = re.compile(r"(sample|example).?submission|submission.?(sample|example|format)", re.I)
_TEST = re.compile(r"(^|[\W_\d])test(ing|set|data)?($|[\W_\d])", re.IGNORECASE)
_NOT_FEATURES = re.compile(r"(^|[\W_])(y|labels?|targets?|answers?|solution)($|[\W_])", re.I)
_PREDICTIONS = re.compile(r"submi|pred|forecast", re.IGNORECASE)
_OTHER_ROWS = re.compile(r"train|valid|hold|(^|[\W_])(val|oof|cv)[\W_]", re.IGNORECASE)
_NOT_PREDICTIONS = re.compile(r"metric|score|importan|summar|report|coef|stabil|clean", re.I)
_ASKS_TO_SUBMIT = re.compile(
    r"\b(write|make|create|produce|generate|save|prepare|build|give)\b[^.?]{0,60}\bsubmission\b",
    re.IGNORECASE,
)
_USUAL_NAME = re.compile(r"(submission|(test_)?pred(iction)?s?)\.\w+", re.IGNORECASE)


def deliverables_of(goal: str, sources: Sequence[Source]) -> Deliverables:
    """Work out what a run must hand over.

    Args:
        goal: The user's goal. Each file that it names is due, unless it is one of the data.
        sources: The data.

    Returns:
        The files that are due, and what predictions among them are checked against.

    Raises:
        UsageError: The goal names a sample submission that is not among the data, or asks for
            a submission that would take an input's place.
    """
    # Each table's variable, and the name that its file or sheet gives it.
    labels = {
        name: unpacked_name(source.relative).stem if len(source.tables) == 1 else name
        for source in sources
        for name in source.tables
    }
    tests = [
        name
        for name, label in labels.items()
        if _TEST.search(label)
        and not (_NOT_FEATURES.search(label) or "submission" in label.lower())
    ]
    # As in "Predict churn for each row of new_customers.csv".
    tests = tests or [
        name
        for name, label in labels.items()
        if re.search(rf"\bpredict.*\bfor\b[^.,]{{0,40}}\b{re.escape(label)}\.\w", goal, re.I)
        and not re.search("train|submission", label, re.I)
    ]
    samples = [name for name, label in labels.items() if _SAMPLE.search(label)]
    if tests:  # without one, a table of submissions is just data
        samples += [name for name, label in labels.items() if "submission" in label.lower()]
    sample = samples[0] if samples else None
    files = _named_files(goal, (source.relative for source in sources))
    if absent := next(filter(_SAMPLE.search, files), None):
        raise UsageError(
            f"The goal names {absent}, which is not among the data. Give that file too."
        )
    asked = _ASKS_TO_SUBMIT.search(goal) is not None
    predicts = asked or kind_of(goal) == "prediction" or any(map(_PREDICTIONS.search, files))
    test = tests[0] if predicts and len(tests) == 1 and len(labels) > 1 else None
    if test is None and sample is None:
        return Deliverables(tuple(files))
    tables = [name for name in files if _is_table(name) and not _OTHER_ROWS.search(name)]
    predictions = list(filter(_PREDICTIONS.search, tables))
    predictions = [name for name in predictions if not _NOT_PREDICTIONS.search(name)]
    if predicts and not predictions and len(tables) == 1 and not _NOT_PREDICTIONS.search(tables[0]):
        predictions = tables
    if asked and not predictions and not any(source.loaded for source in sources):
        predictions = ["submission.csv"]
        if any(source.relative == predictions[0] for source in sources):
            raise UsageError("submission.csv is among the data. Name another file in the goal.")
    return Deliverables(tuple(dict.fromkeys(files + predictions)), tuple(predictions), test, sample)


def prediction_files(due: Deliverables, written: Iterable[str]) -> list[str]:
    """Pick out the files to check as predictions.

    Args:
        due: The run's deliverables.
        written: The files that the cells have written.

    Returns:
        Those that are due as predictions, and those that have a usual name for them.
    """
    if due.test is None and due.sample is None:
        return []
    return [
        n for n in written if n in due.predictions or (_USUAL_NAME.fullmatch(n) and _is_table(n))
    ]


def _named_files(goal: str, inputs: Iterable[str]) -> list[str]:
    text = re.sub(r"\w+://\S+", " ", goal)
    text = _EMPHASIS.sub(r"\2", text)
    given = {PurePosixPath(path).name.casefold() for path in inputs}
    given |= {name.removesuffix(".gz") for name in given}
    for name in sorted(given, key=len, reverse=True):  # these may have spaces and no quotes
        alone = rf"(?<!{_LETTER})(?<![.-]){re.escape(name)}(?!\.?{_LETTER})"
        text = re.sub(alone, " ", text, flags=re.IGNORECASE)
    files = []
    for quoted, bare in _FILE.findall(text):
        path = PurePosixPath(quoted or _WORDS_BEFORE.sub("", bare))
        # Cells can write in their own folder only.
        outside = path.is_absolute() or ".." in path.parts or path.parts[0] == "~"
        files.append(path.name if outside else str(path))
    return list(dict.fromkeys(files))


def _is_table(name: str) -> bool:
    return unpacked_name(name).suffix.lower() in TABLE_SUFFIXES
