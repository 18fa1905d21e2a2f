"""Makes up a shop's catalog and orders. The same arguments always give the same data."""

import csv
import random
import sys
from pathlib import Path

REGIONS = ["north", "south", "east", "west"]
CATEGORIES = ["bakery", "dairy", "drinks", "household", "produce"]
PRODUCTS = 500


def write_catalog() -> None:
    rng = random.Random("catalog")
    with Path("products.csv").open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["product", "category", "price_cents"])
        for product in range(PRODUCTS):
            rows.writerow([product, rng.choice(CATEGORIES), rng.randint(49, 2499)])


def write_orders(region: str, month: str, count: int) -> None:
    rng = random.Random(f"{region} {month}")
    count += rng.randint(-count // 5, count // 5)
    Path("orders").mkdir()
    with Path(f"orders/{region}.csv").open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["region", "day", "product", "quantity", "status"])
        for _ in range(count):
            day = f"{month}-{rng.randint(1, 28):02}"
            product = int(rng.triangular(0, PRODUCTS, 0))
            status = "returned" if rng.random() < 0.03 else "sold"
            rows.writerow([region, day, product, rng.randint(1, 6), status])
    print(f"{count} orders in the {region}")


if __name__ == "__main__":
    if sys.argv[1] == "catalog":
        write_catalog()
    else:
        write_orders(REGIONS[int(sys.argv[2])], sys.argv[3], int(sys.argv[4]))
