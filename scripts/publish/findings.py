"""Keep the line that opens each study's entry in results/README.md up to date."""

import re
from collections.abc import Mapping
from pathlib import Path

from ebmlab.studies.catalogue import shipped_studies

_OPENING = re.compile(r"(?m)^\*\*\[([\w-]+)\].*$")


def with_questions(text: str, studies_dir: Path, pages: Mapping[str, Mapping[str, str]]) -> str:
    """Rewrite each line that starts with `**[study]`, to give the study's question and budgets.

    Args:
        text: The content of results/README.md.
        studies_dir: The folder of study files, which have the questions.
        pages: For each published study, the page of each budget, the main one first.
    """
    questions = {entry.name: entry.question for entry in shipped_studies(studies_dir)}

    def opening(found: re.Match[str]) -> str:
        name = found[1]
        if name not in pages:
            return found[0]
        (budget, page), *others = pages[name].items()
        budgets = ", ".join([f"`{budget}`", *(f"also [`{other}`]({link})" for other, link in others)])
        question = f" *{questions[name]}*" if questions.get(name) else ""
        return f"**[{name}]({page})** ({budgets}).{question}"

    return _OPENING.sub(opening, text)
