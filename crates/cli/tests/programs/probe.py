"""ENDING DIRECTORY. Its one task notes pids there, waits for `go` and reads `words.txt`."""

import os
import sys
import threading
import time
from pathlib import Path

from pyspark import SparkContext, SparkFiles

ending, directory, driver = sys.argv[1], Path(sys.argv[2]), os.getpid()


def work(_: int) -> str:
    print("the executor speaks", file=sys.stderr, flush=True)
    (directory / "pids").write_text(f"{driver}\n{os.getpid()}\n")
    while not (directory / "go").exists():
        time.sleep(0.02)
    return Path(SparkFiles.get("words.txt")).read_text()


spark = SparkContext()
print(spark.version[:3], spark.parallelize([1], 1).map(work).first(), os.environ["NEAP_QUEUE"])
if ending == "linger":
    threading.Thread(target=threading.Event().wait).start()
elif ending == "fail":
    print("the driver gives up", file=sys.stderr)
    sys.exit(7)
