"""Times HyperQueue's in-process cluster, and ends its output with a JSON list of seconds.

Usage: drive_hyperqueue.py array|separate|chain|first TASKS SAMPLES CORES

The clock runs from the submission until the client sees the end. Python's start-up, the imports
and the making of job objects are never on it: they are not HyperQueue's work.
"""

import contextlib
import json
import sys
import time
from pathlib import Path

from hyperqueue import Client, Job, LocalCluster
from hyperqueue.cluster import WorkerConfig

# The scheduler keeps a least delay between its rounds, which an idle cluster has already served.
REST_SECONDS = 0.1
PATIENCE_SECONDS = 120

# Counts of tasks, by job.
Progress = dict[int, dict[str, int]]


def make_job(tasks: int, *, chained: bool = False) -> Job:
    job = Job()
    for _ in range(tasks):
        job.program(["/bin/true"], stdout=None, stderr=None, deps=job.tasks[-1:] if chained else [])
    return job


def make_jobs(work: str, tasks: int) -> list[Job]:
    if work == "separate":
        return [make_job(1) for _ in range(tasks)]
    return [make_job(tasks, chained=work == "chain")]


def start_cluster(cores: int) -> LocalCluster:
    directory = Path("server").absolute()
    directory.mkdir()
    return LocalCluster(str(directory), WorkerConfig(cores=cores))


class Glimpsed(Exception):
    """Breaks out of HyperQueue's wait."""


def glimpse(client: Client, ids: list[int]) -> Progress:
    """The wheel's own wait looks once a second, which would swamp a short job. Take one look."""
    progress: Progress = {}

    def keep(jobs: Progress) -> None:
        progress.update(jobs)
        raise Glimpsed

    with contextlib.suppress(Glimpsed):
        client.connection.wait_for_jobs(ids, keep)
    return progress


def run(client: Client, jobs: list[Job]) -> float:
    """Returns the time at which the jobs were seen to end, having checked that all tasks ran."""
    start = time.perf_counter()
    ids = [client.submit(job).id for job in jobs]
    unfinished = ids
    while unfinished:
        if glimpse(client, unfinished[-1:])[unfinished[-1]]["completed"]:
            progress = glimpse(client, unfinished[:-1]) if len(unfinished) > 1 else {}
            unfinished = sorted(job for job, counts in progress.items() if not counts["completed"])
            continue
        waited = time.perf_counter() - start
        if waited > PATIENCE_SECONDS:
            sys.exit(f"jobs have not ended after {waited:.0f} seconds")
        # Late by a hundredth at most, and too seldom to take a core from the tasks.
        time.sleep(max(0.0002, waited / 100))
    end = time.perf_counter()
    succeeded = sum(counts["finished"] for counts in glimpse(client, ids).values())
    expected = sum(len(job.tasks) for job in jobs)
    if succeeded != expected:
        sys.exit(f"{succeeded} of {expected} tasks succeeded")
    return end


def time_first_job(cores: int) -> list[float]:
    jobs = [make_job(1)]
    start = time.perf_counter()
    with start_cluster(cores) as cluster:
        return [run(cluster.client(), jobs) - start]


def time_warm(jobs: list[Job], samples: int, cores: int) -> list[float]:
    seconds = []
    with start_cluster(cores) as cluster:
        client = cluster.client()
        run(client, [make_job(1)])
        for _ in range(samples):
            time.sleep(REST_SECONDS)
            start = time.perf_counter()
            seconds.append(run(client, jobs) - start)
    return seconds


def main() -> None:
    work = sys.argv[1]
    tasks, samples, cores = map(int, sys.argv[2:])
    if work == "first":
        print(json.dumps(time_first_job(cores)))
    else:
        print(json.dumps(time_warm(make_jobs(work, tasks), samples, cores)))


if __name__ == "__main__":
    main()
