"""Joins orders to the catalog, and adds up what was sold by region and category."""

from pathlib import Path

from pyspark.sql import SparkSession
from pyspark.sql import functions as f

spark = SparkSession.builder.getOrCreate()
products = spark.read.csv(
    "products.csv", "product INT, category STRING, price_cents LONG", header=True
)
orders = spark.read.csv(
    "orders", "region STRING, day DATE, product INT, quantity INT, status STRING", header=True
)

totals = (
    orders.where(f.col("status") == "sold")
    .join(products, "product")
    .groupBy("region", "category")
    .agg(
        f.count("*").alias("orders"),
        f.sum(f.col("quantity") * f.col("price_cents")).alias("revenue_cents"),
    )
)
# On a cluster only the driver has the task's directory, and the totals are few enough for it.
Path("totals.json").write_text("\n".join(totals.toJSON().collect()))
print(f"aggregated by Spark {spark.version} on {spark.sparkContext.master}")
