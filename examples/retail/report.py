"""Prints Spark's totals as a table of revenue."""

import json
import sys
from collections import Counter
from pathlib import Path

revenue: Counter[tuple[str, str]] = Counter()
orders = 0
for line in Path("totals.json").read_text().splitlines():
    row = json.loads(line)
    orders += row["orders"]
    for category in (row["category"], "total"):
        for region in (row["region"], "total"):
            revenue[category, region] += row["revenue_cents"]


def with_total_last(names: set[str]) -> list[str]:
    return [*sorted(names - {"total"}), "total"]


regions = with_total_last({region for _, region in revenue})
print(f"Revenue in {sys.argv[1]}, from {orders:,} orders")
print(" " * 10 + "".join(f"{region:>14}" for region in regions))
for category in with_total_last({category for category, _ in revenue}):
    cells = (f"{revenue[category, region] / 100:>14,.2f}" for region in regions)
    print(f"{category:<10}" + "".join(cells))
