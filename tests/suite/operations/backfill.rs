use super::{assert_attempts_are_unique, backfill, json, kill, miss, with_job};

/// Has no slot while a test runs.
const PAST_DAYS: &str = "cron_expr => '@daily', ends_at => '2021-01-01'";

#[tokio::test]
async fn backfill_runs_each_open_slot_once_oldest_first_and_rerun_gets_new_keys() {
    let db = with_job(PAST_DAYS).await;
    let _nodes = (db.node(&[]).await, db.node(&["--manual-only"]).await);
    db.exec("INSERT INTO bad VALUES ('2020-01-03')").await;
    let counts = "state, total, succeeded, failed, already_succeeded, remaining";
    assert_eq!(backfill(&db, "'2020-01-01', '2020-01-31'", counts).await, "done|30|29|1|0|0");
    assert!(
        db.get::<bool>("SELECT array_agg(slot ORDER BY id) = array_agg(slot ORDER BY slot) FROM hits").await
    );
    assert_eq!(
        db.text("SELECT job_name, scheduled_for::date, status FROM chime.gaps").await,
        "j|2020-01-03|failed"
    );

    db.exec("DELETE FROM bad").await;
    assert_eq!(backfill(&db, "'2020-01-01', '2020-01-31'", counts).await, "done|30|1|0|29|0");
    assert_eq!(db.text("SELECT * FROM chime.gaps").await, "");
    assert_eq!(db.text("SELECT max(attempt), count(*) FROM chime.runs").await, "2|31");

    assert_eq!(backfill(&db, "'2020-01-01', '2020-01-03', rerun => true", counts).await, "done|2|2|0|0|0");
    assert_eq!(
        db.text("SELECT count(*), count(DISTINCT key), count(DISTINCT slot) FROM hits").await,
        "32|32|30"
    );
    assert_attempts_are_unique(&db).await;
}

#[tokio::test]
async fn gaps_count_what_is_left_of_a_huge_stretch_by_shard() {
    let db = with_job("cron_expr => '* * * * * *', ends_at => '2021-01-01', shards => 2").await;
    let _node = db.node(&[]).await;
    miss(&db, "'2020-01-01'", "'2020-01-30 23:59:59'", 2_592_000).await;
    db.exec("INSERT INTO bad VALUES ('2020-01-10 00:00:02')").await;
    assert_eq!(
        backfill(&db, "'2020-01-10', '2020-01-10 00:00:05', shard => 1", "succeeded, failed").await,
        "4|1"
    );
    // A manual run at a time that is no slot fills nothing.
    let manual: i64 = db.get("SELECT chime.run_now('j', '2020-01-20 00:00:00.123456')").await;
    db.exec(&format!("CALL chime.wait({manual})")).await;

    let gaps = db.rows("SELECT shard, slots, status, attempt FROM chime.gaps ORDER BY run_id, shard").await;
    assert_eq!(gaps, ["0|2592000|missed|1", "1|2591995|missed|1", "1|1|failed|2"]);
    for args in [&["gaps"][..], &["gaps", "j"]] {
        let (listed, _) = json(&db, args).await;
        assert_eq!((listed.as_array().unwrap().len(), listed[0]["status"].as_str()), (3, Some("failed")));
    }
}

#[tokio::test]
async fn backfill_never_collides_with_the_schedule_or_another_backfill() {
    let db =
        with_job("every => '100 ms', ends_at => now() + '3 s', catch_up => 'all', max_instances => 3").await;
    let _nodes = (db.node(&[]).await, db.node(&[]).await);
    for _ in 0..4 {
        db.exec("SELECT chime.backfill('j', now() - interval '1 s', 'infinity') FROM generate_series(1, 2)")
            .await;
        backfill(&db, "(SELECT slots_since - interval '1 s' FROM chime.cron_jobs)", "state").await;
    }
    db.until("SELECT bool_and(state = 'done' AND remaining = 0) FROM chime.backfills").await;
    assert_eq!(db.text("SELECT slot FROM hits GROUP BY slot HAVING count(*) > 1").await, "");
    assert_eq!(db.text("SELECT count(DISTINCT origin) FROM chime.runs").await, "2");
    assert_attempts_are_unique(&db).await;
}

#[tokio::test]
async fn slots_that_the_cursor_has_not_passed_are_left_to_the_schedule() {
    let db = with_job("every => '100 ms'").await;
    let _node = db.node(&["--manual-only"]).await;
    db.until("SELECT next_run_at < now() FROM chime.job_status").await;
    let since = "(SELECT slots_since - interval '250 ms' FROM chime.cron_jobs)";
    assert_eq!(backfill(&db, since, "succeeded, left_to_schedule > 0, remaining").await, "3|t|0");
}

#[tokio::test]
async fn long_backfill_is_paced_survives_its_node_and_can_be_cancelled() {
    let db = with_job("cron_expr => '* * * * * *', ends_at => '2021-01-01'").await;
    let first = db.node(&[]).await;
    db.exec("SELECT chime.backfill('j', '2020-01-01', '2021-01-01')").await;
    db.until("SELECT count(*) > 20 FROM hits").await;
    kill(&db, first).await;
    assert!(db.get::<bool>("SELECT count(*) <= 11 FROM chime.runs WHERE finished_at IS NULL").await);

    let before: i64 = db.get("SELECT count(*) FROM hits").await;
    let _second = db.node(&[]).await;
    db.until(&format!("SELECT count(*) > {before} + 20 FROM hits")).await;
    let (cancelled, _) = json(&db, &["backfill", "--cancel", "1"]).await;
    assert_eq!(
        (cancelled["state"].as_str(), cancelled["total"].as_i64()),
        (Some("cancelled"), Some(31_622_400))
    );
    let (ended, succeeded) = json(&db, &["backfill", "--follow", "1"]).await;
    assert!(!succeeded);
    assert_eq!(
        db.text("SELECT count(*), count(DISTINCT slot) FROM hits").await,
        format!("{0}|{0}", ended["succeeded"])
    );
    assert_eq!(db.text("SELECT count(*) FROM chime.runs WHERE finished_at IS NULL").await, "0");
}

#[tokio::test]
async fn backfill_command_reads_times_in_the_jobs_zone_and_fails_with_its_runs() {
    let db = with_job("cron_expr => '0 9 * * *', timezone => 'Asia/Tokyo', ends_at => '2021-01-01'").await;
    let _node = db.node(&[]).await;
    db.exec("INSERT INTO bad VALUES ('2020-01-02 00:00Z')").await;
    let (done, succeeded) =
        json(&db, &["backfill", "j", "--since", "2020-01-01 09:00", "--until", "2020-01-04"]).await;
    assert_eq!((done["succeeded"].as_i64(), done["failed"].as_i64(), succeeded), (Some(2), Some(1), false));
}

#[tokio::test]
async fn bad_backfills_are_refused_and_a_deleted_job_ends_its_own() {
    let db = with_job(PAST_DAYS).await;
    db.exec("SELECT chime.schedule('manual', command => 'SELECT')").await;
    for (arguments, complaint) in [
        ("'nope', '2020-01-01'", "does not exist"),
        ("'manual', '2020-01-01'", "no schedule"),
        ("'j', NULL", "since NULL"),
        ("'j', '-infinity'", "out of range"),
        ("'j', '2020-01-02', '2020-01-01'", "not before until"),
        ("'j', '2999-01-01'", "in the future"),
        ("'j', '2020-01-01', shard => 1", "shard 1"),
    ] {
        let error = db.error(&format!("SELECT chime.backfill({arguments})")).await;
        assert!(error.message().contains(complaint) && error.hint().is_some(), "{error}");
    }
    db.exec("SELECT chime.backfill('j', '2020-01-01'); SELECT chime.unschedule('j')").await;
    let _node = db.node(&[]).await;
    let ended = "SELECT cancelled_because FROM chime.backfills WHERE finished_at IS NOT NULL";
    db.until_text(ended, "the job was deleted").await;
}
