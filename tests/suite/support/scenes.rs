//! Jobs to put through a fault, and what must be true of them afterwards.

use super::{NodeProcess, Sql, pgchime};

pub(crate) fn spawn_node(url: &str, args: &[&str]) -> NodeProcess {
    NodeProcess::spawn(pgchime().env("DATABASE_URL", url).arg("run").args(args))
}

pub(crate) async fn node_at(url: &str, args: &[&str]) -> NodeProcess {
    spawn_node(url, args).ready().await
}

/// Adds one-statement jobs that must run every slot, all at the same instants, and that log them in `ticks`.
pub(crate) async fn add_tickers(sql: &Sql, count: usize) {
    sql.exec(&format!(
        "CREATE TABLE ticks (job text DEFAULT chime.job_name(), slot timestamptz DEFAULT chime.scheduled_for(),
                             at timestamptz DEFAULT now());
         INSERT INTO chime.cron_jobs (name, every, starts_at, catch_up, command)
         SELECT 'tick-' || n, '400 ms', '2020-01-01Z', 'all', 'INSERT INTO ticks DEFAULT VALUES'
         FROM generate_series(1, {count}) n"
    ))
    .await;
}

/// Waits until every ticker has run a slot that is still to come, then checks that none had a slot twice, early
/// or not at all.
pub(crate) async fn assert_ticking(sql: &Sql) {
    let now = sql.text("SELECT clock_timestamp()").await;
    sql.until(&format!(
        "SELECT bool_and(name IN (SELECT job FROM ticks WHERE slot > '{now}')) FROM chime.cron_jobs WHERE name LIKE 'tick-%'"
    ))
    .await;
    let wrong =
        "SELECT * FROM (SELECT *, slot - lag(slot) OVER (PARTITION BY job ORDER BY slot) AS gap FROM ticks) t
                 WHERE gap <> '400 ms' OR at < slot";
    assert_eq!(sql.text(wrong).await, "");
    let unmatched = "SELECT (SELECT count(*) FROM ticks) - count(*) FROM chime.runs WHERE job_name LIKE 'tick-%' AND status = 'succeeded'";
    assert_eq!(sql.text(unmatched).await, "0");
}

/// Adds a one-shot that is due now. `columns` are further arguments of `chime.schedule`.
pub(crate) async fn run_once(sql: &Sql, name: &str, command: &str, columns: &str) {
    sql.exec(&format!(
        "SELECT chime.schedule('{name}', command => $job${command}$job$, run_at => now() {columns})"
    ))
    .await;
}

/// Waits until a job's runs are these, as `status@node` in order.
pub(crate) async fn until_runs(sql: &Sql, name: &str, expected: &str) {
    let runs = "SELECT string_agg(concat_ws('@', status, node), ' ' ORDER BY id) FROM chime.runs";
    sql.until_text(&format!("{runs} WHERE job_name = '{name}'"), expected).await;
}

/// Waits until this many of the database's backends are in a wait, such as `PgSleep` or `advisory`.
pub(crate) async fn until_waiting(sql: &Sql, event: &str, count: usize) {
    let backends = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()";
    sql.until_text(&format!("{backends} AND wait_event = '{event}'"), &count.to_string()).await;
}

/// Adds `counter`, and returns a command that raises it, and on its first attempt then hangs with the row locked.
pub(crate) async fn hanging_increment(sql: &Sql) -> &'static str {
    sql.exec("CREATE TABLE counter AS SELECT 0 AS n").await;
    "UPDATE counter SET n = n + 1; SELECT pg_sleep(600) WHERE chime.attempt() = 1"
}
