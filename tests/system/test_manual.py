"""The manual's commands print what it says they do, and its links lead somewhere."""

import os
import re

import guides
import pytest
from kit import ROOT

EXAMPLES = [page for page in guides.PAGES if re.search("```(console|pycon)", page.read_text())]
EVERY_PAGE = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize("page", EXAMPLES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_commands_of_a_page(page, tmp_path):
    if (name := guides.python_variable(page)) and name not in os.environ:
        pytest.skip(f"set {name}, as tools/dev/test.sh does")
    steps, printed = guides.steps(page.read_text()), guides.run(page, tmp_path)
    for (command, shown), output in zip(steps, printed, strict=True):
        assert guides.agree(shown, output), f"$ {command}{output}"


def test_the_readme_has_the_counts_that_the_guide_measures():
    guide = dict(guides.steps((ROOT / "docs/guides/legacy-training.md").read_text()))
    (ignoring,) = (shown for command, shown in guide.items() if "--ignore-errors" in command)
    number = re.search(r"Trained on (\d+) records", ignoring)[1]
    assert f"trains on {number} of" in (ROOT / "README.md").read_text()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub("```.*?```", "", page.read_text(), flags=re.S), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    links = [
        (page, (page.parent / target).resolve() if target else page, anchor)
        for page in EVERY_PAGE
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    broken = [
        each
        for each in links
        if not each[1].exists() or (each[2] and each[2] not in anchors(each[1]))
    ]
    assert broken == []
    assert set(EVERY_PAGE[1:]) - {target for _, target, _ in links} == set()
