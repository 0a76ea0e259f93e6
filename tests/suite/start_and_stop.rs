//! Installing the schema, starting a node, stopping it and starting it again.

use nix::sys::signal::Signal;

use crate::support::{Db, NodeProcess, pgchime, server};

fn last_line(output: &std::process::Output) -> String {
    assert!(!output.status.success());
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(stderr.lines().count(), 1, "{stderr}");
    stderr.into_owned()
}

#[tokio::test]
async fn nodes_that_start_together_migrate_once() {
    let db = Db::empty_on(server().await).await;
    assert!(last_line(&db.cli(&["run", "--no-migrate"]).await).contains("pgchime migrate"));
    let nodes = futures::future::join_all([db.node(&[]), db.node(&[]), db.node(&[])]).await;
    assert_eq!(nodes.iter().filter(|node| node.log().contains("schema is now at version")).count(), 1);
    assert_eq!(db.text("SELECT count(*) FROM chime.nodes").await, "3");
}

#[tokio::test]
async fn the_printed_migration_installs_the_same_schema() {
    let db = Db::empty_on(server().await).await;
    let printed = pgchime().args(["migrate", "--print"]).output().await.unwrap();
    db.exec(&String::from_utf8(printed.stdout).unwrap()).await;
    let _node = db.node(&["--no-migrate"]).await;
    db.exec("SELECT chime.schedule('j', NULL, 'SELECT 1')").await;
    assert_eq!(db.run_now("j").await, "succeeded|1 row|");
}

#[tokio::test]
async fn a_schema_that_is_too_new_is_refused_even_by_a_running_node() {
    let db = Db::new().await;
    let mut node = db.node(&[]).await;
    db.exec("INSERT INTO chime.migrations (version, name) VALUES (9999, 'future')").await;
    assert!(!node.exited().await.success() && node.log().contains("too new"));
    for command in ["run", "migrate"] {
        assert!(last_line(&db.cli(&[command]).await).contains("version 9999, which is too new"));
    }
}

#[tokio::test]
async fn a_wrong_database_gives_one_line_without_the_password() {
    let server = server().await;
    let closed_port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    for (url, cause) in [
        (server.url_as("app", "hunter2", "postgres"), "password authentication failed"),
        (server.url("nowhere"), "does not exist"),
        (format!("postgres://app:hunter2@127.0.0.1:{closed_port}/db"), "refused"),
        (server.url_as("app", "app-password", "postgres"), "may create a schema"),
    ] {
        let line = last_line(&pgchime().args(["run", "--database-url", &url]).output().await.unwrap());
        assert!(
            line.contains(cause) && !line.contains("hunter2") && !line.contains("app-password"),
            "{line}"
        );
    }
}

#[tokio::test]
async fn slots_owed_while_no_node_was_up_are_run_or_recorded() {
    let db = Db::new().await;
    db.exec("INSERT INTO chime.cron_jobs (name, every, command) SELECT unnest('{kept,deleted,paused,rescheduled}'::text[]), '100 ms', 'SELECT 1'").await;
    let mut node = db.node(&[]).await;
    db.until("SELECT count(DISTINCT job_id) = 4 FROM chime.runs WHERE status = 'succeeded'").await;
    node.stop().await;
    assert_eq!(db.text("SELECT count(*) FROM chime.nodes").await, "0");

    db.exec(
        "INSERT INTO chime.cron_jobs (name, every, command) VALUES ('unseen', '100 ms', 'SELECT 1');
             INSERT INTO chime.cron_jobs (name, run_at, command) VALUES ('once', now(), 'SELECT 1')",
    )
    .await;
    db.until("SELECT clock_timestamp() > max(created_at) + interval '550 ms' FROM chime.cron_jobs").await;
    db.exec(
        "DELETE FROM chime.cron_jobs WHERE name IN ('deleted', 'unseen'); SELECT chime.pause('paused');
             UPDATE chime.cron_jobs SET every = '1 day' WHERE name = 'rescheduled'",
    )
    .await;
    let _node = db.node(&[]).await;

    // Each ended schedule has as many slots on record as fit between its start and its end.
    let owed = "SELECT name FROM chime.job_log l WHERE ended_slots AND floor(extract(epoch FROM changed_at - schedule_set_at) * 10)
                = (SELECT sum(slots) FROM chime.runs r WHERE r.job_id = l.id) ORDER BY 1";
    db.until_text(owed, "deleted\npaused\nrescheduled\nunseen").await;
    db.until_text("SELECT status FROM chime.runs WHERE job_name = 'once'", "succeeded").await;
    db.until("SELECT bool_or(status = 'missed' AND slots >= 4) AND sum(slots) * interval '100 ms' = max(scheduled_for) - min(schedule_set_at)
              FROM chime.runs r JOIN chime.cron_jobs j ON j.id = r.job_id WHERE j.name = 'kept'")
        .await;
}

#[tokio::test]
async fn a_one_second_job_a_month_behind_recovers_with_one_row() {
    let db = Db::new().await;
    db.exec("ALTER TABLE chime.cron_jobs DISABLE TRIGGER prepare_job;
             INSERT INTO chime.cron_jobs (name, cron_expr, timezone, command, slots_since) VALUES ('j', '* * * * * *', 'Europe/Berlin', 'SELECT 1', now() - interval '720 hours')")
        .await;
    let _node = db.node(&[]).await;
    db.until("SELECT count(*) > 0 FROM chime.runs WHERE status = 'succeeded'").await;
    assert_eq!(
        db.text(
            "SELECT status, slots BETWEEN 2591990 AND 2592100 FROM chime.runs ORDER BY scheduled_for LIMIT 1"
        )
        .await,
        "missed|t"
    );
}

async fn node_with_a_blocked_run(db: &Db, flags: &[&str]) -> NodeProcess {
    db.exec("SELECT pg_advisory_lock(1), chime.schedule('j', NULL, 'SELECT pg_advisory_xact_lock_shared(1)', run_at => now())").await;
    let node = db.node(flags).await;
    db.until_text("SELECT status FROM chime.runs", "running").await;
    node.signal(Signal::SIGTERM);
    node.logged("stopping").await;
    node
}

#[tokio::test]
async fn sigterm_lets_a_run_finish_and_starts_no_more() {
    let db = Db::new().await;
    let mut node = node_with_a_blocked_run(&db, &["--log-format", "json", "--node-name", "n1"]).await;
    db.until("SELECT draining FROM chime.nodes").await;
    db.exec("SELECT chime.schedule('later', NULL, 'SELECT 1', run_at => now())").await;
    db.applied().await;
    db.exec("SELECT pg_advisory_unlock(1)").await;
    assert!(node.exited().await.success());
    assert_eq!(db.text("SELECT job_name, status FROM chime.runs").await, "j|succeeded");

    let line: serde_json::Value = serde_json::from_str(&node.logged("run succeeded").await).unwrap();
    assert_eq!((&line["node"], &line["run_id"], &line["shard"]), (&"n1".into(), &1.into(), &0.into()));
    assert!(line["slot"].as_str().unwrap().ends_with('Z'));
}

#[tokio::test]
async fn a_second_signal_or_the_end_of_the_grace_ends_the_run_and_queues_its_retry() {
    for (flags, second_signal) in [(&[][..], true), (&["--shutdown-grace", "200ms"][..], false)] {
        let db = Db::new().await;
        let mut node = node_with_a_blocked_run(&db, flags).await;
        if second_signal {
            node.signal(Signal::SIGINT);
        }
        assert!(node.exited().await.success());
        assert_eq!(
            db.rows("SELECT attempt, status FROM chime.runs ORDER BY 1").await,
            ["1|lost", "2|pending"]
        );
        db.until_text(
            "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'",
            "",
        )
        .await;
    }
}

#[tokio::test]
async fn a_starting_node_logs_the_next_fire_times() {
    let db = Db::new().await;
    db.exec("SELECT chime.schedule('new-year', NULL, 'SELECT 1', run_at => '2099-01-01Z')").await;
    assert!(db.node(&[]).await.logged("new-year").await.contains("2099-01-01T00:00:00Z"));

    db.exec("INSERT INTO chime.cron_jobs (cron_expr, command) SELECT '@yearly', 'SELECT 1' FROM generate_series(1, 99)").await;
    let node = db.node(&[]).await;
    node.logged("next run at").await;
    assert!(node.log().contains("jobs=100") && node.log().lines().count() < 10, "{}", node.log());
}

#[tokio::test]
async fn a_database_that_defaults_to_serializable_is_served() {
    let db = Db::new().await;
    db.exec(&format!("ALTER DATABASE {} SET default_transaction_isolation = serializable", db.name)).await;
    db.exec(
        "INSERT INTO chime.cron_jobs (run_at, command) SELECT now(), 'SELECT 1' FROM generate_series(1, 300)",
    )
    .await;
    let _node = db.node(&["--sql-connections", "4"]).await;
    db.until("SELECT count(*) = 300 FROM chime.runs WHERE finished_at IS NOT NULL").await;
    assert_eq!(db.text("SELECT DISTINCT status, error FROM chime.runs").await, "succeeded|");
}
