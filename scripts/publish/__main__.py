"""Rebuild results/ from its records, after adding those of any studies that are named."""

import argparse
import sys
from pathlib import Path

from ebmlab.errors import InputError
from scripts.publish.documents import rebuild
from scripts.publish.records import add_studies

ROOT = Path(__file__).parents[2]


def main() -> None:
    parser = argparse.ArgumentParser(prog="make results ARGS=", description=__doc__)
    parser.add_argument(
        "manifests", nargs="*", type=Path, help="studies to add, such as runs/studies/table1-standard.json"
    )
    try:
        added = add_studies(parser.parse_args().manifests, ROOT)
        for path in rebuild(ROOT, [manifest.name for manifest in added]):
            print(f"changed {path.relative_to(ROOT)}")
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
