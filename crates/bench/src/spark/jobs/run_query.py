"""Prints the result of the query in a file, which may name the tables in `tpch`."""

import re
import sys
from pathlib import Path

from pyspark.sql import SparkSession

query = Path(sys.argv[1]).read_text()
names = re.findall(r"\w+", re.sub(r"--.*", "", query))

spark = SparkSession.builder.getOrCreate()
print(spark.sparkContext.defaultParallelism, "threads")
for table in sorted(Path("tpch").glob("*.parquet")):
    if table.stem in names:
        spark.read.parquet(str(table)).createOrReplaceTempView(table.stem)
for row in spark.sql(query).collect():
    print(*row)
spark.stop()
