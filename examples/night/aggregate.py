"""Adds up one day's orders by region and product, and names the regions that had any."""

import sys
from pathlib import Path

from pyspark.sql import SparkSession

spark = SparkSession.builder.getOrCreate()
orders = spark.read.csv(sys.argv[1], "region STRING, product INT, cents LONG", mode="FAILFAST")
totals = orders.groupBy("region", "product").sum("cents").orderBy("region", "product").collect()
Path("totals.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in totals))
Path("regions").write_text("\n".join(sorted({row.region for row in totals})))
