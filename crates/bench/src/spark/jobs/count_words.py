"""Prints the commonest words of this very file."""

from pyspark.sql import SparkSession, functions

spark = SparkSession.builder.getOrCreate()
print(spark.sparkContext.defaultParallelism, "threads")
lines = spark.read.text(__file__)
words = lines.select(functions.explode(functions.split("value", r"\W+")).alias("word"))
counts = words.where("word != ''").groupBy("word").count()
for word, count in counts.orderBy(functions.desc("count"), "word").take(5):
    print(word, count)
spark.stop()
