"""JUnit XML, which CI servers show as test results."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple
from xml.etree import ElementTree

Result = Literal["passed", "failure", "error", "skipped"]

_NOT_TEXT = re.compile("[\0-\x08\x0b-\x1f\x7f\ud800-\udfff\ufffe\uffff]")


class Case(NamedTuple):
    group: str
    name: str
    result: Result
    message: str = ""
    details: str = ""
    failure_type: str = ""
    seconds: float | None = None


def escaped(text: str) -> str:
    """Spell out the characters that neither XML nor UTF-8 can hold."""
    return _NOT_TEXT.sub(lambda found: ascii(found[0])[1:-1], text)


def document(name: str, cases: Sequence[Case], seconds: float | None = None, remarks: str = "") -> str:
    root, found = ElementTree.Element("testsuites"), Counter(each.result for each in cases)
    totals = {"tests": len(cases), "failures": found["failure"], "errors": found["error"], "skipped": found["skipped"]}
    suite = _add(root, "testsuite", "", name=name, time=seconds, **totals)
    for each in cases:
        case = _add(suite, "testcase", "", classname=each.group, name=each.name, time=each.seconds)
        if each.result != "passed":
            _add(case, each.result, each.details, type=each.failure_type or None, message=each.message)
        elif each.details:
            _add(case, "system-out", each.details)
    if remarks:
        _add(suite, "system-out", remarks)
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"


def _add(parent: ElementTree.Element, tag: str, text: str, /, **attributes: object) -> ElementTree.Element:
    given = {key: escaped(str(value)) for key, value in attributes.items() if value is not None}
    element = ElementTree.SubElement(parent, tag, given)
    element.text = escaped(text)
    return element
