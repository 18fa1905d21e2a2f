"""Makes up one hour's orders, in place of reading the tills. An hour always has the same ones."""

import csv
import random
import sys
from pathlib import Path

path = Path(sys.argv[1])
rng = random.Random(f"{path.parent.name} {path.stem}")
path.parent.mkdir(parents=True, exist_ok=True)
# Spark passes over hidden files, so it never reads half of one.
unfinished = path.with_name(f".{path.name}")
with unfinished.open("w", newline="") as file:
    for _ in range(rng.randint(100, 300)):
        region = rng.choice(["north", "south", "east", "west"])
        csv.writer(file).writerow([region, rng.randrange(20), rng.randint(49, 2499)])
unfinished.replace(path)
