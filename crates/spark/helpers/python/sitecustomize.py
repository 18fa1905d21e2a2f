"""Swaps in compiled PySpark as Python starts, and bounds the wait for forgotten threads."""

import importlib.machinery
import importlib.util
import os
import sys

HERE = os.path.dirname(__file__)


class Abandoned(BaseException):
    """Ends Python's wait for the program's other threads."""


def use_compiled_pyspark() -> None:
    """Spark's zip files hold only source, which every start would compile again."""
    for position, entry in enumerate(sys.path):
        unpacked = os.path.join(HERE, "compiled", os.path.basename(entry))
        if (
            entry.startswith(os.environ.get("SPARK_HOME", HERE))
            and entry.endswith(".zip")
            and os.path.isdir(unpacked)
        ):
            sys.path[position] = unpacked


def bound_the_wait_for_threads() -> None:
    import signal
    import threading
    import time

    wait_for_threads = getattr(threading, "_shutdown")  # noqa: B009

    def bounded() -> None:
        returned_at = int(time.time() * 1000)

        def check(*_: object) -> None:
            pyspark = sys.modules.get("pyspark")
            jvm = pyspark and pyspark.SparkContext._jvm
            if jvm and jvm.neap.Lingering.isOverdue(returned_at):
                raise Abandoned

        if (
            threading.active_count() == 1
            or threading.current_thread() is not threading.main_thread()
        ):
            wait_for_threads()
            return
        signal.signal(signal.SIGALRM, check)
        signal.setitimer(signal.ITIMER_REAL, 1, 1)
        try:
            wait_for_threads()
        except Abandoned:
            print(
                "[neap: the program has ended and Spark is idle, so its other threads are stopped]",
                file=sys.stderr,
            )
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    setattr(threading, "_shutdown", bounded)  # noqa: B010


def step_aside() -> None:
    """Leaves the path as Spark made it, and runs the `sitecustomize` that this one hides."""
    others = [entry for entry in sys.path if entry != HERE]
    # In an outside cluster it lies among the application's own files, which must stay on the path.
    if os.path.basename(HERE) == "neap-python":
        sys.path[:] = others
        entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        os.environ["PYTHONPATH"] = os.pathsep.join(entry for entry in entries if entry != HERE)
    hidden = importlib.machinery.PathFinder.find_spec(__name__, others)
    # Spark may have put a second copy of this very file on the path.
    if hidden and hidden.loader and not hasattr(sys, "_has_neaps_hook"):
        setattr(sys, "_has_neaps_hook", True)  # noqa: B010
        sys.modules[__name__] = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(sys.modules[__name__])


use_compiled_pyspark()
if "PYSPARK_GATEWAY_PORT" in os.environ:
    bound_the_wait_for_threads()
step_aside()
