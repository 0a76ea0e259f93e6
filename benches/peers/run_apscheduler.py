"""APScheduler with its SQL store, running jobs that insert a row into `hits`.

The database is DATABASE_URL. For each line of input, the rows of the table `plan`
become jobs, and a line of output says so.
"""

import os
import pickle
import sys
import threading
from datetime import UTC, datetime, timedelta
from functools import cache

import psycopg
from apscheduler.executors.pool import ThreadPoolExecutor
from apscheduler.job import Job
from apscheduler.jobstores.sqlalchemy import SQLAlchemyJobStore
from apscheduler.schedulers.background import BackgroundScheduler
from apscheduler.triggers.base import BaseTrigger
from apscheduler.triggers.cron import CronTrigger
from apscheduler.triggers.interval import IntervalTrigger

URL = os.environ["DATABASE_URL"]
# As many as pgchime gives SQL jobs by default.
CONNECTIONS = 16


@cache
def connection_of(_thread: int) -> psycopg.Connection:
    return psycopg.connect(URL, autocommit=True, prepare_threshold=0)


def hit(n: int) -> None:
    connection = connection_of(threading.get_ident())
    connection.execute("INSERT INTO hits VALUES (%s::bigint, clock_timestamp())", (n,))


@cache
def trigger_for(at: datetime, times: int) -> BaseTrigger:
    if times == 1:
        return CronTrigger(hour=at.hour, minute=at.minute, second=at.second, timezone=UTC)
    end = at + timedelta(seconds=times - 0.5)
    return IntervalTrigger(seconds=1, start_date=at, end_date=end, timezone=UTC)


def load_plan(scheduler: BackgroundScheduler, connection: psycopg.Connection) -> None:
    """Copies in what `add_job` would write, which for 100,000 jobs saves minutes of set-up."""
    template = Job(
        scheduler,
        func=hit,
        args=(0,),
        kwargs={},
        trigger=CronTrigger(timezone=UTC),
        executor="default",
        next_run_time=None,
        # By default a job that is a second late is dropped.
        misfire_grace_time=None,
        coalesce=False,
        max_instances=100,
    ).__getstate__()
    plan = connection.execute("DELETE FROM plan RETURNING n, at, times").fetchall()
    statement = "COPY apscheduler_jobs (id, next_run_time, job_state) FROM STDIN"
    with connection.cursor().copy(statement) as copy:
        for n, local_time, times in plan:
            at = local_time.astimezone(UTC)
            name = f"{n} {at}"
            job = {"id": name, "args": (n,), "trigger": trigger_for(at, times), "next_run_time": at}
            state = pickle.dumps(template | job, pickle.HIGHEST_PROTOCOL)
            copy.write_row((name, at.timestamp(), state))
    scheduler.wakeup()


def main() -> None:
    store = SQLAlchemyJobStore(
        URL.replace("postgresql://", "postgresql+psycopg://"),
        # The store's transactions are single statements, so this saves two round trips of three.
        engine_options={"isolation_level": "AUTOCOMMIT"},
    )
    scheduler = BackgroundScheduler(
        jobstores={"default": store},
        executors={"default": ThreadPoolExecutor(CONNECTIONS)},
        timezone=UTC,
    )
    scheduler.start()
    with psycopg.connect(URL, autocommit=True) as connection:
        connection.execute("CREATE TABLE IF NOT EXISTS plan (n bigint, at timestamptz, times int)")
        print("scheduler ready", file=sys.stderr, flush=True)
        for _ in sys.stdin:
            load_plan(scheduler, connection)
            print("loaded", flush=True)


if __name__ == "__main__":
    main()
