"""Writing into docs/results.md, and the folder of its plots and CSV files."""

import re
from pathlib import Path

from benchmarks.harness.measuring import print_table
from sb3_hybrid_grpo.common.plain_text import markdown_table

ROOT = Path(__file__).parent.parent.parent
PAGE, PUBLISHED = ROOT / "docs" / "results.md", ROOT / "docs" / "results"


def publish_table(name, header, rows):
    print_table(header, rows)
    table, page = markdown_table(header, rows), PAGE.read_text(encoding="utf-8")
    PAGE.write_text(re.sub(rf"(?s)(?<=<!-- {name} -->).+?(?=<!-- end -->)", f"\n{table}\n", page), encoding="utf-8")
