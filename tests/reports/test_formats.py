"""Test the page in a real browser, the LaTeX in a real TeX, and a user's names in every format."""

import io
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from ebmlab.reports.formats import print_report
from ebmlab.reports.latex import latex
from ebmlab.reports.report import report, report_all
from ebmlab.reports.tables import ReportTable
from ebmlab.store.records import Metric

LATIN_NAMES = [
    "<script>document.title='x'</script><img src=x>",
    '=HYPERLINK("a", "b") & {{ 7*7 }} &amp;',
    r"a | b \ c \| $x^2$ \input{f} 5% #1 ~",
    "[link](x) *y* _z_ `c` --flag",
    "two\nlines",
    "@β = 1e-3, Größe",
]
NAMES = [*LATIN_NAMES, "старый\rMac", "日本語 עברית 🙂"]
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def named_study(store, names, **study):
    """Report on a study in which each name is a row, a column, a note and part of the title."""
    runs = {
        name: store.runs([10.0 - i, 20.0 - 1.1 * i, 30.0 - i], beta=float(i)) for i, name in enumerate(names)
    }
    store.study(
        {(row, column): runs[row] for row in names for column in names},
        manifest={"command": names[0]},
        title=" ".join(names[:6]),
        notes=names,
        claims=[{"row": name, "baseline": names[0], "column": name, "by": 2} for name in names[1:]],
        contrasts={"row": names[0]},
        **study,
    )
    report_all(store.path)


class Cells(HTMLParser):
    """Collect the tags of an HTML text, and the text of its table cells."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.cells, self.inside = set(), [], False
        self.feed(html)

    def handle_starttag(self, tag, _):
        self.tags.add(tag)
        if tag in ("td", "th"):
            self.cells.append("")
            self.inside = True
        elif tag == "br":
            self.handle_data("\n")
        elif tag == "svg":  # A plot ends its cell.
            self.inside = False

    def handle_endtag(self, tag):
        self.inside = self.inside and tag not in ("td", "th")

    def handle_data(self, text):
        if self.inside:
            self.cells[-1] += text


def test_names_stay_text_and_the_page_and_the_markdown_have_the_same_cells(store):
    named_study(store, NAMES)
    page = Cells(store.text("index.html"))
    markdown = Cells(MarkdownIt("gfm-like", {"linkify": False}).render(store.text("s.md")))
    assert markdown.tags == {"h1", "h2", "table", "thead", "tbody", "tr", "th", "td", "br", "ul", "li"}
    assert not page.tags & {"script", "img"}
    assert {name.replace("\r", "\n") for name in NAMES} <= set(markdown.cells)
    # The page sets a verdict's word apart, without the colon.
    words = [{" ".join(cell.replace(":", "").split()) for cell in found.cells} for found in (page, markdown)]
    assert words[0] == words[1]
    inert = {f"'{name}" if name[0] in "=@" else name.replace("\r", "\n") for name in NAMES[1:]}
    for file in ("s.csv", "s-seeds.csv", "s-verdicts.csv", "s-contrasts.csv"):
        assert {line["row"] for line in store.csv(file)} - {NAMES[0]} == inert
    assert NAMES[-1] in store.text("s.tex")


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex")
def test_the_latex_compiles_keeps_names_as_text_and_fits_its_pages(store):
    named_study(store, LATIN_NAMES)
    rows = [[f"(row {i})", *(f"{i}.{j:02} ± 0.001 (n=3)\npaper: 1.0" for j in range(14))] for i in range(130)]
    large = ReportTable(["", *(f"a long heading for column {j}" for j in range(14))], rows, "Title")
    notes = ["a_long_folder" * 20, "many words " * 800]
    (store.path / "large.tex").write_text(latex("Large", [large], notes), encoding="utf-8")
    (store.path / "main.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}"
        r"\begin{document}\input{reports/s}\input{large}"
        r"\newbox\all\setbox\all\hbox{\input{reports/s-verdicts}\input{reports/s-contrasts}}\clearpage"
        r"\parindent0pt BARE\par\resizebox{\linewidth}{!}{\input{reports/s-table}}"
        r"\par\resizebox{\linewidth}{!}{\box\all}"
        r"\end{document}"
    )
    run = {"cwd": store.path, "capture_output": True, "encoding": "utf-8", "errors": "replace"}
    compiled = subprocess.run(["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "main"], **run)
    assert compiled.returncode == 0, compiled.stdout[-2000:]
    assert not re.findall(r"Overfull.*|Float too large.*", compiled.stdout)
    text = subprocess.run(["pdftotext", "-raw", "main.pdf", "-"], **run).stdout
    for expected in ("<script>document.title", r"\input{f} 5% #1", "--flag", "&amp;", "129.13", "0.00"):
        assert expected in text
    assert all(name in text.partition("BARE")[2] for name in (r"\input{f} 5% #1", "--flag", "&amp;"))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page_stands_alone_and_fits_wide_and_narrow_windows_in_light_and_dark(store, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    named_study(
        store, [*NAMES, "unbroken" * 20], figures=[{"kind": "trend", "name": "t", "rows": NAMES[5:6]}]
    )
    alone = shutil.move(store.path / "reports/index.html", tmp_path / "alone.html")
    shutil.rmtree(store.path)
    requests, errors, backgrounds = [], [], set()
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS)
        page = browser.new_page(java_script_enabled=False)
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(alone.as_uri())
        for width, scheme in ((1400, "light"), (390, "dark")):
            page.set_viewport_size({"width": width, "height": 800})
            page.emulate_media(color_scheme=scheme)
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert page.locator(".scroll").first.evaluate("box => box.scrollWidth > box.clientWidth")
        assert page.locator("h3").first.inner_text() == "Verdicts"
        assert page.locator("pre").inner_text() == NAMES[0]
        assert page.locator("img").evaluate_all("all => all.map(i => i.naturalWidth > 0 && !!i.alt)") == [
            True
        ]

        # The first claim: an effect of 1.033 [0.890, 1.177] where 2 was claimed.
        boxes = [
            page.locator(f".verdicts {mark}").first.bounding_box() for mark in (".zero", "circle", ".claimed")
        ]
        zero, effect, claimed = (box["x"] + box["width"] / 2 for box in boxes)
        assert 2 * (effect - zero) / (claimed - zero) == pytest.approx(3.1 / 3, abs=0.02)
        browser.close()
    assert [url for url in requests if not url.startswith("data:")] == [alone.as_uri()]
    assert (errors, len(backgrounds)) == ([], 2)


@pytest.mark.parametrize("width", [60, 100, 170])
def test_the_terminal_has_one_table_that_fits_then_the_verdicts_then_three_notes(store, width):
    runs = [store.runs([1.125 + i, 2.0, 4.0 * i], beta=float(i)) for i in range(2)]
    columns = [f"a_long_metric_{i}" for i in range(20)]
    cells = {(f"row {i}, sampler.steps=20", name): runs[i % 2] for i in range(41) for name in columns}
    claim = {"row": "row 1, sampler.steps=20", "baseline": "row 0, sampler.steps=20", "by": 1}
    content = store.content(
        cells, claims=[claim | {"column": columns[-1]}], notes=[f"note {i}" for i in range(8)]
    )
    print_report(console := Console(file=io.StringIO(), width=width), content)
    table, rest = console.file.getvalue().split("Does row 1")
    assert max(map(len, (table + rest).splitlines())) <= min(width, 100)
    assert {f"{columns[0]}:", f"{columns[-1]}:", "sampler.steps=20", "1.04"} <= set(table.split())
    assert table.count(columns[0]) == 1
    assert "…" not in table
    assert (rest.count("\n- "), "41 rows" in rest, columns[-2] in rest) == (3, True, True)


def test_a_study_with_no_published_figures_never_speaks_of_the_paper(store, capsys):
    caveat = {"caveats": ["not the paper's network"]}
    cells = {(row, "c"): store.runs([1.0, 2.0 * i], beta=i, scored=caveat) for i, row in enumerate("ab")}
    claims = [{"row": "b", "baseline": "a", "column": "c", "by": 1}]
    store.study(cells, claims=claims, contrasts={"row": "a"}, manifest={"changes": ["steps=2 (9)"]})
    report_all(store.path)
    paths = [path for path in (store.path / "reports").iterdir() if path.suffix not in (".png", ".pdf")]
    texts = {path.name: path.read_text("utf-8") for path in paths}
    texts["index.html"] = texts["index.html"].partition("</style>")[2]
    assert not [name for name, text in texts.items() if "paper" in text.lower()]
    assert "paper" not in capsys.readouterr().out.replace(str(store.path), "").lower()


@pytest.mark.parametrize(("metrics", "beside"), [({}, True), ({"c": ["m"]}, True), ({"c": ["fid"]}, False)])
def test_a_published_figure_stands_beside_ours_only_on_the_same_scale(store, capsys, metrics, beside):
    published = {"source": "X", "values": {"a": {"c": (0.01085, 0.0004)}}, "metrics": metrics}
    report(store.study({("a", "c"): store.runs([28.0, 29.0])}, published=published), store.path)
    assert ("0.01085" in capsys.readouterr().out) == beside
    assert store.csv("s.csv")[0]["paper_comparable"] == str(beside)
    assert "0.01085 ± 0.00040" in store.text("s.md")


def study_of_metrics(store, metrics, **study):
    """Report on two rows. `metrics` maps each column's name to its metric and that metric's unit."""
    values = {"a": [1.0, 2.0, 4.0], "b": [3.0, 4.1, 6.2]}
    keys = {column: key for column, (key, _) in metrics.items()}
    runs = {row: store.runs([dict.fromkeys(keys.values(), v) for v in values[row]], tag=row) for row in "ab"}
    manifest = store.study({(row, name): runs[row] for row in runs for name in metrics}, keys, **study)
    manifest.metrics = {key: Metric(unit=unit, better="higher") for key, unit in metrics.values()}
    report(manifest, store.path)


def test_every_table_names_its_metric_and_unit_in_every_format(store, capsys):
    metrics = {"Roll": ("log_likelihood", "nats"), "Tags": ("accuracy", "%")}
    claims = [{"row": "b", "baseline": "a", "column": name, "by": 1} for name in metrics]
    notes = [f"Columns that name no metric show {key}." for key, _ in metrics.values()]
    study_of_metrics(store, metrics, claims=claims, contrasts={"row": "a"}, notes=notes)
    terminal = capsys.readouterr().out
    table, _, sentences = terminal.partition("Does")
    assert {"Log-likelihood", "(nats)", "Accuracy", "(%)"} <= set(table.split())
    assert "in Tags, Accuracy (%)?" in sentences
    for name in ("s.md", "index.html"):
        text = store.text(name)
        for cells in (["Roll: Log-likelihood (nats)", "Tags: Accuracy (%)"], ["a: Tags, Accuracy (%)"]):
            assert all(cell in text for cell in cells)
    assert store.text("s.md").count("Tags: Accuracy (%)") == 2  # It heads the results and the contrasts.
    for name in ("s.tex", "s-table.tex", "s-verdicts.tex", "s-contrasts.tex"):
        printed = [line for line in store.text(name).splitlines() if not line.startswith("%")]
        assert all(word in "".join(printed) for word in ("likelihood", "(nats)", "Accuracy", r"(\%)")), name
    for name in ("s.csv", "s-verdicts.csv", "s-contrasts.csv"):
        assert {(line["metric"], line["unit"]) for line in store.csv(name)} == set(metrics.values())
    assert "name no metric" not in terminal + store.text("s.md") + store.text("index.html")


def test_a_heading_gets_only_what_it_lacks(store):
    expected = {
        "Buffer FID": ("fid_digits_buffer", "", "Buffer FID"),
        "NLL": ("nll", "nats", "NLL (nats)"),
        "Success % (256)": ("success", "%", "Success % (256)"),
        "Accuracy": ("subset_accuracy", "%", "Accuracy: Subset accuracy (%)"),
        "Ratio 0.1": ("gradient_ratio", "", "Ratio 0.1: Gradient ratio"),
        "Seeds": ("val_err", "s", "Seeds: Calibration error (s)"),
    }
    metrics = {column: (key, unit) for column, (key, unit, _) in expected.items()}
    study_of_metrics(store, metrics, labels={"val_err": "Calibration error"})
    assert f"|  | {' | '.join(heading for *_, heading in expected.values())} |" in store.text("s.md")


def test_a_papers_table_names_a_metric_once_above_its_columns(store):
    study_of_metrics(store, {"yeast": ("accuracy", "%"), "scene": ("accuracy", "%"), "NLL": ("nll", "")})
    header = store.text("s-table.tex").partition("toprule\n")[2].splitlines()
    assert header[:2] == [
        r" & \multicolumn{2}{c}{Accuracy (\%)} & \multicolumn{1}{c}{} \\",
        r"\cmidrule(l){2-3}",
    ]
