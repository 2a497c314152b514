"""A study's report, computed once for all formats."""

from collections.abc import Sequence

from ebmlab.reports import spreadsheets, tables
from ebmlab.reports.contrasts import contrasts
from ebmlab.reports.latex import latex
from ebmlab.reports.markup import markdown
from ebmlab.reports.notes import notes
from ebmlab.reports.results import Results
from ebmlab.reports.verdicts import verdicts


class Content:
    def __init__(self, results: Results) -> None:
        self.results, self.title = results, results.title
        self.verdicts, self.contrasts = verdicts(results), contrasts(results)
        self.results_table = tables.results_table(results)
        self.verdict_table = tables.verdict_table(results, self.verdicts)
        self.contrast_table = tables.contrast_table(results, self.contrasts)
        self.tables = [t for t in (self.results_table, self.verdict_table, self.contrast_table) if t.rows]
        self.notes = notes(results, self.verdicts, self.contrasts)

    def files(self, figures: Sequence[str]) -> dict[str, str]:
        """Each text file's name and content."""
        results = self.results
        texts = {
            ".md": markdown(self.title, self.tables, self.notes, figures),
            ".tex": latex(self.title, self.tables, self.notes),
            ".csv": spreadsheets.summary_csv(results),
            "-seeds.csv": spreadsheets.seeds_csv(results),
        }
        if self.verdicts:
            texts["-verdicts.csv"] = spreadsheets.verdicts_csv(results, self.verdicts)
        if self.contrasts:
            texts["-contrasts.csv"] = spreadsheets.contrasts_csv(results, self.contrasts)
        return {results.manifest.name + ending: text for ending, text in texts.items()}
