"""Writes the results of a conformance run as JUnit XML, which CI servers show."""

import re
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from ptekit.frontend.conformance.outcomes import Status
from ptekit.frontend.conformance.results import CaseResult, Results

# XML cannot hold these characters even as references, and a backend's message may have any.
_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_KNOWN_FAILURES = "known-failures"


def junit_xml(results: Results) -> bytes:
    """Returns the document. What fails the run is a failure. Refused and known cases are skipped."""
    root = Element("testsuites", name=f"{results.backend} conformance")
    for name, cases in results.by_suite.items():
        suite = SubElement(root, "testsuite", name=name)
        SubElement(SubElement(suite, "properties"), "property", name="runs_on", value=results.runs_on)
        suite.extend([_test_case(results.backend, case) for case in cases])
    if results.stale:
        suite = SubElement(root, "testsuite", name=_KNOWN_FAILURES)
        for name, reason in results.stale.items():
            test = SubElement(suite, "testcase", classname=f"{results.backend}.{_KNOWN_FAILURES}", name=name)
            SubElement(test, "failure", message=reason)
    for element in (root, *root):
        _add_totals(element)
    indent(root)
    text = _FORBIDDEN.sub("\N{REPLACEMENT CHARACTER}", tostring(root, encoding="unicode"))
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{text}\n'.encode()


def _test_case(backend: str, case: CaseResult) -> Element:
    outcome = case.outcome
    test = Element(
        "testcase", classname=f"{backend}.{case.suite}", name=case.name, time=f"{case.seconds:.3f}"
    )
    if case.is_new_failure:
        failure = SubElement(test, "failure", type=str(outcome.fault), message=outcome.first_line)
        failure.text = "\n\n".join(filter(None, (str(outcome), case.reproducer)))
    elif outcome.status is not Status.RIGHT:
        label = "known failure" if case.is_known_failure else outcome.status
        SubElement(test, "skipped", message=f"{label}: {outcome.first_line}")
    return test


def _add_totals(element: Element) -> None:
    for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("skipped", "skipped")):
        element.set(attribute, str(len(list(element.iter(tag)))))
    element.set("errors", "0")
    element.set("time", f"{sum(float(test.get('time', 0)) for test in element.iter('testcase')):.3f}")
