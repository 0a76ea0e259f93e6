"""A pgqueuer worker whose one entry point inserts a row into `hits`.

The database is DATABASE_URL. The benchmark adds jobs by SQL.
"""

import os
import sys
from datetime import timedelta

import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, Job, Queries, QueueManager

URL = os.environ["DATABASE_URL"]
# As many as pgchime gives SQL jobs by default.
CONNECTIONS = 16
BATCH = 250


async def skip_reset(_connection: asyncpg.Connection) -> None:
    """By default asyncpg resets a connection on its return, which doubles the round trips."""


async def main() -> None:
    queries = Queries(AsyncpgDriver(await asyncpg.connect(URL)))
    if not await queries.has_table("pgqueuer"):
        await queries.install()
    pool = await asyncpg.create_pool(URL, min_size=CONNECTIONS, max_size=CONNECTIONS, reset=skip_reset)
    manager = QueueManager(queries)
    # By default it sleeps for 100 ms at least, however soon the next job is due.
    manager.min_dequeue_poll_interval = timedelta(milliseconds=1)

    @manager.entrypoint("hit")
    async def hit(job: Job) -> None:
        await pool.execute("INSERT INTO hits VALUES ($1, clock_timestamp())", int(job.payload or b""))

    print("worker ready", file=sys.stderr, flush=True)
    await manager.run(batch_size=BATCH)


if __name__ == "__main__":
    uvloop.run(main())
