"""A verdict as JUnit XML: one test case for each limit, and one for the whole. It holds scores only."""

from xml.etree import ElementTree

from turnahead.checks.verdict import LimitCheck, Verdict

_ELEMENTS = {"failed": "failure", "inconclusive": "error"}
"""CI shows a skipped test as green, so an inconclusive one is an error."""


def format_junit(verdict: Verdict, suite_name: str) -> bytes:
    checks = [*verdict.limits, LimitCheck("verdict", verdict.outcome, " ".join([verdict.headline, *verdict.reasons]))]
    outcomes, root = [check.outcome for check in checks], ElementTree.Element("testsuites")
    counts = {"tests": len(checks), "failures": outcomes.count("failed"), "errors": outcomes.count("inconclusive")}
    attributes = {name: str(count) for name, count in counts.items()}
    suite = ElementTree.SubElement(root, "testsuite", attributes, name=_replace_control_characters(suite_name))
    for check in checks:
        name, message = map(_replace_control_characters, (check.name, check.message))
        case = ElementTree.SubElement(suite, "testcase", classname="turnahead", name=name)
        if check.outcome == "passed":
            ElementTree.SubElement(case, "system-out").text = message
        else:
            ElementTree.SubElement(case, _ELEMENTS[check.outcome], message=message)
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return document + b"\n"


def _replace_control_characters(text: str) -> str:
    """XML cannot hold them, even escaped."""
    return "".join(character if character.isprintable() else " " for character in text)
