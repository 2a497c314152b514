"""Write the table of spreads that `ebmlab plan` uses, from results/records: `python -m scripts.spreads`."""

from pathlib import Path

from ebmlab.files.atomic import write_text
from ebmlab.store.archive import Archive
from ebmlab.studies.spreads import PUBLISHED, published_table

RECORDS = Path(__file__).parents[1] / "results" / "records"


def current_table() -> str:
    """Compute the table of spreads from the published records."""
    archive = Archive(RECORDS)
    return published_table(archive.manifests, archive)


if __name__ == "__main__":
    write_text(PUBLISHED, current_table())
