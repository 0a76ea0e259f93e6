use super::{EAGER, assert_attempts_are_unique, miss, with_job};

#[tokio::test]
async fn failed_and_skipped_slots_are_repaired_once_each() {
    let db = with_job("shards => 2, retry_backoff => '0', catch_up => 'all'").await;
    let _nodes = (db.node(EAGER).await, db.node(EAGER).await);
    let three_slots =
        "UPDATE chime.cron_jobs SET every = '100 ms', starts_at = now(), ends_at = now() + '300 ms'";
    db.exec(&format!("INSERT INTO bad VALUES (NULL, 1); {three_slots}")).await;
    db.until_text("SELECT count(*) FROM chime.gaps WHERE status = 'failed'", "3").await;
    db.exec("SELECT chime.pause_all(); DELETE FROM bad").await;
    db.exec(&format!("{three_slots}, repair_window = '1 hour'")).await;
    db.until_text("SELECT sum(slots) FROM chime.gaps WHERE status = 'skipped'", "6").await;
    assert_eq!(db.text("SELECT count(*) FROM chime.runs WHERE origin = 'repair'").await, "0");

    db.exec("SELECT chime.resume_all()").await;
    db.until_text("SELECT * FROM chime.gaps", "").await;
    assert_eq!(db.text("SELECT count(*), count(DISTINCT key) FROM hits").await, "12|12");
    assert_attempts_are_unique(&db).await;
}

#[tokio::test]
async fn a_slot_that_keeps_failing_is_repaired_three_times() {
    let db = with_job("run_at => now(), repair_window => '1 hour', retry_backoff => '0'").await;
    db.exec("INSERT INTO bad SELECT run_at FROM chime.cron_jobs").await;
    let _node = db.node(EAGER).await;
    // Later repairs wait for a part of the window, unless the job has succeeded since.
    for repairs in 1..=3 {
        let ended = "SELECT count(*) FROM ONLY chime.runs WHERE origin = 'repair'";
        db.until_text(ended, &repairs.to_string()).await;
        db.run_now("j").await;
    }
    db.until(
        "SELECT s.last_ending = p.last_finished_at AND p.last_status = 'succeeded' AND s.resume_at IS NULL AND s.again_at IS NULL
         FROM chime.repair_sweeps s, chime.progress p",
    )
    .await;
    let attempts = "SELECT string_agg(attempt::text, '' ORDER BY id) FROM chime.runs WHERE series = 0";
    assert_eq!(db.text(attempts).await, "1234");
}

#[tokio::test]
async fn repair_takes_the_part_of_a_stretch_within_the_window_oldest_first() {
    let db = with_job("every => '1 hour', repair_window => '25.5 hours', enabled => false").await;
    miss(&db, "schedule_set_at - interval '1000 hours'", "schedule_set_at - interval '1 hour'", 1000).await;
    let _node = db.node(EAGER).await;
    db.run_now("j").await;
    db.until("SELECT last_status IS NOT NULL FROM chime.progress").await;
    assert_eq!(db.text("SELECT slots, in_progress FROM chime.gaps").await, "1000|f");

    db.exec("TRUNCATE hits; SELECT chime.resume('j')").await;
    db.until_text("SELECT slots, in_progress FROM chime.gaps", "975|f").await;
    assert!(
        db.get::<bool>("SELECT array_agg(slot ORDER BY id) = array_agg(slot ORDER BY slot) FROM hits").await
    );
}

#[tokio::test]
async fn a_suspended_job_and_a_lost_at_most_once_run_are_not_repaired() {
    let db = with_job("run_at => now(), repair_window => '1 hour', retry_backoff => '0'").await;
    db.exec(
        "INSERT INTO bad DEFAULT VALUES; UPDATE chime.cron_jobs SET suspend_after = 1;
         INSERT INTO chime.cron_jobs (name, run_at, repair_window, retry_backoff, on_crash, command) VALUES
             ('lost', now(), '1 hour', '0', 'fail', 'SELECT pg_terminate_backend(pg_backend_pid())')",
    )
    .await;
    let _node = db.node(EAGER).await;
    db.until_text("SELECT string_agg(status, ' ' ORDER BY status) FROM ONLY chime.runs", "failed lost").await;
    db.exec("SELECT chime.schedule('witness', command => 'SELECT work()', run_at => now(), repair_window => '1 hour', retry_backoff => '0')").await;
    db.until_text("SELECT job_name FROM ONLY chime.runs WHERE origin = 'repair'", "witness").await;
    assert_eq!(db.text("SELECT count(*) FROM chime.runs WHERE job_name <> 'witness'").await, "2");
}
