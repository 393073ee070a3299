"""The programs of tables.md, and the example that it names."""

import re
from pathlib import Path

from conftest import ROOT
from processes import python


def test_the_click_model_learns_and_the_guide_reads_its_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output = python(ROOT / "scripts" / "examples" / "train_clicks.py", "data").stdout
    right, total = map(int, re.findall(r"\d+", output))
    assert total == 2001 and right > 0.88 * total

    Path("countries.txt").write_text("br\nde\n")
    names = {}
    for program in re.findall(r"```python\n(.*?)```", (ROOT / "docs/tables.md").read_text(), re.S):
        exec(program, names)
    assert names["history"].shape == (20_000 % 8192, 16)
    assert len(names["country"].vocabulary) == 2
