"""Uses what most applications do, so that the classes that it loads can be archived."""

import os

from pyspark import SparkContext
from pyspark.sql import SparkSession, functions

here = os.getcwd()
SparkContext._ensure_initialized()
SparkContext._jvm.neap.WarmUp.untilClaimed(SparkContext._jvm.java.io.File(here))

spark = SparkSession.builder.getOrCreate()
spark.sparkContext.parallelize(range(100)).map(lambda n: (n % 3, n)).reduceByKey(max).collect()
people = spark.createDataFrame([(1, "a", 0.5), (2, "b", 1.5)], ["id", "name", "score"]).cache()
people.withColumn("loud", functions.udf(str.upper)("name")).show()
people.write.partitionBy("name").parquet(f"file://{here}/people")
people.write.json(f"file://{here}/lines")
spark.read.parquet(f"file://{here}/people").createOrReplaceTempView("people")
spark.read.json(f"file://{here}/lines").union(
    spark.sql("SELECT id, name, score FROM people")
).distinct().collect()
spark.range(100).groupBy((functions.col("id") % 3).alias("rest")).count().orderBy("rest").collect()
spark.stop()
