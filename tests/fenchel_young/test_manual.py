import re
from pathlib import Path

MANUAL = Path(__file__).parents[2] / "docs" / "fenchel-young.md"


def test_the_examples_run_in_order():
    names = {}
    for block in re.findall(r"```python\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL):
        exec(block, names)
    assert names["converged"].all()
    assert ((names["probabilities"] > 0.5) == names["y"][300:].numpy()).mean() > 0.85
