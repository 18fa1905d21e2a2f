"""Adds up the orders that arrive in a folder, by region."""

import sys
from pathlib import Path

from pyspark.sql import SparkSession

inbox, checkpoint = Path(sys.argv[1]), Path(sys.argv[2])
inbox.mkdir(exist_ok=True)
spark = SparkSession.builder.appName("totals").getOrCreate()
orders = spark.readStream.csv(str(inbox), schema="region STRING, amount LONG")
totals = orders.groupBy("region").sum("amount")
query = totals.writeStream.start(
    format="console", outputMode="complete", checkpointLocation=str(checkpoint)
)
Path("streaming").touch()
query.awaitTermination()
