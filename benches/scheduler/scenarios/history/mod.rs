//! With 100,000 jobs and 10 million runs: status queries, open dashboards and a burst.

mod questions;
mod web;

use anyhow::{Result, ensure};

use self::web::Web;
use super::{burst, lateness};
use crate::contender::{CROWD, Contender, System};
use crate::lab::{Db, Lab, Process};
use crate::report::Limit::Unset;
use crate::report::{Table, count, number};

const RUNS: i64 = 10_000_000;
const DASHBOARDS: usize = 50;

/// A week of runs. The job `idle-1` has a tenth of them, one run in 50 failed, and so did the last of one job in 100.
async fn generate(db: &Db, jobs: i64, runs: i64) -> Result<()> {
    // Building indexes afterwards is several times faster than keeping them up.
    let indexes = db
        .rows(
            "SELECT indexrelid::regclass::text, pg_get_indexdef(indexrelid) FROM pg_index
             WHERE indrelid = 'chime.runs'::regclass AND NOT indisunique",
        )
        .await?;
    let drops: String =
        indexes.iter().map(|index| format!("DROP INDEX {};", index.get::<_, &str>(0))).collect();
    let creates: String = indexes.iter().map(|index| format!("{};", index.get::<_, &str>(1))).collect();
    // Retention is off, or the node would spend the measurement removing the busy job's runs.
    db.run(&format!(
        "BEGIN;
         SET LOCAL maintenance_work_mem = '512MB';
         UPDATE chime.retention SET enabled = false;
         {drops}
         INSERT INTO chime.runs (job_id, job_name, job_version, owner, scheduled_for, started_at, finished_at, node,
                                 status, output, error)
         SELECT first.id - 1 + n, 'idle-' || n, 1, current_user, slot, slot + interval '1 ms', slot + interval '3 ms', 'node-1',
                CASE WHEN failed THEN 'failed' ELSE 'succeeded' END, CASE WHEN NOT failed THEN 'INSERT 0 1' END,
                CASE WHEN failed THEN 'division by zero' END
         FROM (SELECT CASE WHEN hashint8(i) % 10 = 0 THEN 1 ELSE 1 + i % {jobs} END AS n, hashint8(i + {runs}) % 50 = 0 AS failed,
                      now() - interval '7 days' * (1 - i::float8 / {runs}) AS slot
               FROM (SELECT generate_series(1, {runs}::bigint) AS i) numbers) runs,
              (SELECT id FROM chime.cron_jobs WHERE name = 'idle-1') first;
         {creates}
         UPDATE chime.progress
         SET last_run_at = now(), last_finished_at = now(), last_success_at = now() - interval '1 hour',
             last_status = CASE WHEN job_id % 100 = 0 THEN 'failed' ELSE 'succeeded' END,
             last_failure_at = CASE WHEN job_id % 100 = 0 THEN now() END, failures_in_a_row = (job_id % 100 = 0)::int;
         COMMIT"
    ))
    .await?;
    db.settle().await
}

pub(super) async fn run(lab: &mut Lab) -> Result<()> {
    let (jobs, runs) = (lab.options.scaled(CROWD), lab.options.scaled(RUNS));
    let size = format!("{} jobs and {} runs", count(jobs), count(runs));
    let db = Contender::crowd(lab, System::Pgchime).await?;
    generate(&db, jobs, runs).await?;

    let web = Web::new()?;
    let process = Process::spawn(web.serve_from(&mut lab.node_command(&db.url)))?.ready().await?;
    let mut node = Contender { system: System::Pgchime, db, process };
    web.wait_until_up().await?;
    let failures = questions::ask(lab, &node.db, &web, &size).await;
    burst::on(lab, &mut node, &format!("A burst beside {size}")).await?;

    let header = ["Open dashboards", "Median late, ms", "p99", "Worst"];
    let mut table = Table::new(format!("Lateness with {size}"), &header);
    for dashboards in [0, DASHBOARDS] {
        let viewers = web.open_dashboards(dashboards).await?;
        let late = lateness::probe(&mut node).await?;
        viewers.close().await?;
        table.row(dashboards, [late.median(), late.p99(), late.max()].map(number));
        if dashboards > 0 {
            let figure = format!("Lateness with {dashboards} open dashboards: p99, ms");
            lab.targets.judge(&figure, late.p99(), lateness::P99_LIMIT, Unset);
        }
    }
    table.print();
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    node.stop(lab).await
}
