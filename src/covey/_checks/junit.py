"""JUnit XML, which CI systems show as a list of tests."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Literal, NamedTuple
from xml.etree import ElementTree

# XML 1.0 cannot hold these, even as character references.
_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class JUnitCase(NamedTuple):
    """One test. `message` says in a line why it did not pass, and `details` has the rest."""

    group: str
    name: str
    outcome: Literal["passed", "failure", "error", "skipped"] = "passed"
    message: str = ""
    details: str = ""


def junit_xml(suite: str, cases: Iterable[JUnitCase]) -> bytes:
    """The content of a JUnit file with one test suite, named `suite`."""
    root = ElementTree.Element("testsuite", name=_legal(suite))
    counts: Counter[str] = Counter()
    for case in cases:
        counts[case.outcome] += 1
        test = ElementTree.SubElement(
            root, "testcase", classname=_legal(case.group), name=_legal(case.name)
        )
        if case.outcome != "passed":
            reason = ElementTree.SubElement(test, case.outcome, message=_legal(case.message))
            reason.text = _legal(case.details)
    root.set("tests", str(counts.total()))
    root.set("failures", str(counts["failure"]))
    root.set("errors", str(counts["error"]))
    root.set("skipped", str(counts["skipped"]))
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"


def _legal(text: str) -> str:
    return _FORBIDDEN.sub(lambda found: ascii(found[0])[1:-1], text)
