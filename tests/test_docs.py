import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("results/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(
        r"\]\(<?(?!https?:)([^)#>]*)#?([^)>]*)>?\)", page.read_text(encoding="utf-8")
    ):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


@pytest.mark.parametrize(
    ("page", "name"), [("library.md", "found"), ("continual.md", "learner"), ("samples.md", "kid")]
)
def test_the_example_runs(page, name):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL):
        exec(block, names)
    assert name in names
