"""Prints, as JSON, all that a program can see of how it was started."""

import json
import os
import re
import subprocess
import sys

from pyspark.sql import SparkSession

spark = SparkSession.builder.getOrCreate()
context = spark.sparkContext
java = context._jvm
child = subprocess.check_output(["printenv", "-0"], text=True)
seen = {
    "arguments": sys.argv[1:],
    "settings": dict(context.getConf().getAll()),
    "path": [re.sub("-[-0-9a-f]{36}", "", entry) for entry in os.environ["PYTHONPATH"].split(":")],
    "variables": dict(os.environ),
    "java's variables": dict(java.System.getenv()),
    "child's variables": dict(entry.split("=", 1) for entry in child.split("\0") if entry),
    "properties": {
        name: value
        for name, value in java.System.getProperties().items()
        if not name.startswith(("spark.", "java.class.path", "sun.java.command", "java.vm.info"))
    },
    "directory": [os.getcwd(), java.java.io.File("").getAbsolutePath(), os.umask(0)],
    "heap": java.Runtime.getRuntime().maxMemory(),
    "hadoop": java.org.apache.spark.deploy.SparkHadoopUtil.get().conf().get("mine"),
    "log level": str(java.org.apache.logging.log4j.LogManager.getRootLogger().getLevel()),
    "tables": [table.name for table in spark.catalog.listTables()],
    "result": [
        context.parallelize([1, 2]).map(lambda n: __import__("helper").double(n)).collect(),
        spark.sql("SELECT reflect('java.lang.System', 'getProperty', 'mine')").collect(),
        spark.sql("SELECT string(timestamp_seconds(0)), 1 / 0").collect(),
        spark.read.text("words.txt").collect(),
    ],
}
print(json.dumps(seen))
sys.exit(3)
