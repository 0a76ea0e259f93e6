//! The policy columns and the actions, on real nodes. A job that must block waits for advisory lock 1.

use crate::support::Db;

const BLOCKS: &str = "SELECT pg_advisory_xact_lock_shared(1)";
const CLOSE_GATE: &str = "SELECT pg_advisory_lock(1)";
const OPEN_GATE: &str = "SELECT pg_advisory_unlock(1)";

/// The jobs with a slot of their 100 ms schedule missing from `chime.runs`, or in it twice.
const UNACCOUNTED: &str = "
    SELECT job_name FROM (
        SELECT job_name, scheduled_for - lag(coalesce(scheduled_through, scheduled_for)) OVER (PARTITION BY job_id ORDER BY scheduled_for) AS gap,
               coalesce(scheduled_through, scheduled_for) - scheduled_for = (slots - 1) * interval '100 ms' AS counted
        FROM chime.runs WHERE attempt = 1 AND shard = 0 AND origin = 'schedule') r
    WHERE gap <> '100 ms' OR NOT counted";

fn count(filter: &str, least: i32) -> String {
    format!("SELECT coalesce(sum(slots), 0) >= {least} FROM chime.runs WHERE {filter}")
}

#[tokio::test]
async fn a_blocked_job_accounts_for_every_slot_under_each_policy() {
    let db = Db::new().await;
    db.exec(CLOSE_GATE).await;
    let _nodes = (db.node(&[]).await, db.node(&[]).await);
    db.exec(&format!(
        "INSERT INTO chime.cron_jobs (name, overlap, catch_up, max_instances, every, command) SELECT *, '100 ms', '{BLOCKS}' FROM (VALUES
             ('latest', 'queue', 'latest', 1), ('all', 'queue', 'all', 1), ('skip', 'skip', 'latest', 1),
             ('replace', 'replace', 'latest', 1), ('two', 'skip', 'latest', 2)) v"
    ))
    .await;
    for filter in [
        "job_name = 'latest' AND status = 'missed'",
        "job_name = 'all' AND status = 'pending'",
        "job_name = 'skip' AND status = 'skipped'",
        "job_name = 'replace' AND status = 'cancelled' AND error LIKE 'replaced%'",
        "job_name = 'two' AND status = 'skipped'",
    ] {
        db.until(&count(filter, 4)).await;
    }
    let open = "SELECT job_name, status, count(*) FROM chime.runs WHERE finished_at IS NULL AND job_name IN ('latest', 'skip', 'two') GROUP BY 1, 2 ORDER BY 1, 2";
    db.until_text(open, "latest|pending|1\nlatest|running|1\nskip|running|1\ntwo|running|2").await;
    assert_eq!(db.text("SELECT state FROM chime.job_status WHERE name = 'latest'").await, "running");

    db.exec(OPEN_GATE).await;
    db.until("SELECT count(*) = 5 FROM (SELECT FROM chime.runs WHERE status = 'succeeded' GROUP BY job_id HAVING count(*) >= 6) jobs").await;
    assert_eq!(db.text(UNACCOUNTED).await, "");
    let overlapping = "SELECT a.id FROM chime.runs a JOIN chime.runs b USING (job_name)
                       WHERE job_name <> 'two' AND a.scheduled_for < b.scheduled_for AND a.started_at IS NOT NULL AND b.started_at < coalesce(a.finished_at, 'infinity')";
    assert_eq!(db.text(overlapping).await, "", "one at a time, oldest first");
    assert_eq!(db.text("SELECT id FROM chime.runs WHERE job_name = 'all' AND status IN ('missed', 'skipped') OR started_at < scheduled_for").await, "");
}

#[tokio::test]
async fn retries_keep_their_key_and_survive_a_restart() {
    let db = Db::new().await;
    db.exec("CREATE TABLE fixed (); SELECT chime.schedule('j', NULL, $j$DO $$ BEGIN RAISE NOTICE '%', chime.idempotency_key();
                 PERFORM 1 / (chime.attempt() / 3); END $$$j$, run_at => now(), max_attempts => 5, retry_backoff => '1 hour')")
        .await;
    let mut node = db.node(&[]).await;
    db.until_text("SELECT attempt, status FROM chime.runs ORDER BY 1", "1|failed\n2|pending").await;
    assert_eq!(db.text("SELECT state, last_status FROM chime.job_status").await, "scheduled|failed");
    node.stop().await;

    db.exec("UPDATE chime.active_runs SET not_before = now() WHERE status = 'pending'; UPDATE chime.cron_jobs SET retry_backoff = '50 ms'").await;
    let _node = db.node(&[]).await;
    db.until_text(
        "SELECT attempt, status, job_version FROM chime.runs ORDER BY 1",
        "1|failed|1\n2|failed|2\n3|succeeded|2",
    )
    .await;
    assert_eq!(db.text("SELECT count(DISTINCT split_part(output, E'\\n', 1)), count(DISTINCT scheduled_for) FROM chime.runs").await, "1|1");
    assert!(db.get::<bool>("SELECT b.started_at - a.finished_at >= '100 ms' FROM chime.runs a, chime.runs b WHERE (a.attempt, b.attempt) = (2, 3)").await);
    assert_eq!(db.text("SELECT state FROM chime.job_status").await, "done");
}

#[tokio::test]
async fn pausing_drops_waiting_slots_and_pending_retries() {
    let db = Db::new().await;
    db.exec(CLOSE_GATE).await;
    let _node = db.node(&[]).await;
    db.exec(&format!(
        "SELECT chime.schedule('waits', '@every 100ms', '{BLOCKS}', catch_up => 'all'),
                chime.schedule('retries', NULL, 'SELECT 1/0', run_at => now(), max_attempts => 2, retry_backoff => '1 hour')"
    ))
    .await;
    db.until("SELECT count(DISTINCT job_name) = 2 FROM chime.runs WHERE status = 'pending'").await;
    db.exec("UPDATE chime.cron_jobs SET enabled = false").await;
    let states = "SELECT DISTINCT job_name, status FROM chime.runs ORDER BY 1, 2";
    db.until_text(states, "retries|cancelled\nretries|failed\nwaits|missed\nwaits|running").await;
    db.exec(OPEN_GATE).await;
    db.until_text(states, "retries|cancelled\nretries|failed\nwaits|missed\nwaits|succeeded").await;
    assert_eq!(db.text(UNACCOUNTED).await, "");
}

#[tokio::test]
async fn paused_job_resumes_without_a_burst_and_in_phase() {
    let db = Db::new().await;
    db.exec(
        "SELECT chime.schedule('j', '@every 100ms', 'SELECT 1', catch_up => 'all', enabled => false),
                    chime.schedule('once', NULL, 'SELECT 1', run_at => now(), enabled => false)",
    )
    .await;
    let _node = db.node(&[]).await;
    assert_eq!(db.run_now("j").await, "succeeded|1 row|");
    db.until("SELECT clock_timestamp() > min(created_at) + interval '500 ms' FROM chime.cron_jobs").await;
    db.exec("UPDATE chime.cron_jobs SET enabled = true").await;
    db.until(&count("job_name = 'j' AND origin = 'schedule'", 2)).await;
    let wrong = "SELECT r.id FROM chime.runs r JOIN chime.cron_jobs j ON j.id = r.job_id WHERE j.name = 'j' AND origin = 'schedule'
                 AND (scheduled_for < j.updated_at OR extract(epoch FROM scheduled_for - j.created_at) % 0.1 <> 0)";
    assert_eq!(db.text(wrong).await, "");
    db.until_text("SELECT state FROM chime.job_status WHERE name = 'once'", "done").await;
}

#[tokio::test]
async fn a_one_shot_runs_again_only_for_a_new_time() {
    let db = Db::new().await;
    let _node = db.node(&[]).await;
    db.exec("SELECT chime.schedule('j', NULL, 'SELECT 1', run_at => '2020-01-01 00:00:00.5Z')").await;
    db.until_text("SELECT state FROM chime.job_status", "done").await;
    for edit in [
        "description = 'x'",
        "run_at = '2020-01-01 00:00:00Z'",
        "enabled = false",
        "enabled = true",
        "deleted_at = now()",
        "deleted_at = NULL",
    ] {
        db.exec(&format!("UPDATE chime.cron_jobs SET {edit}")).await;
        db.applied().await;
    }
    db.exec("UPDATE chime.cron_jobs SET run_at = '2019-01-01Z', command = 'SELECT 1/0'").await;
    db.until_text("SELECT state FROM chime.job_status", "failed").await;
    assert_eq!(
        db.rows(
            "SELECT extract(year FROM scheduled_for AT TIME ZONE 'UTC'), status FROM chime.runs ORDER BY id"
        )
        .await,
        ["2020|succeeded", "2019|failed"]
    );
}

#[tokio::test]
async fn slots_lie_between_starts_at_and_ends_at_and_keep_their_jitter_out_of_the_record() {
    let db = Db::new().await;
    let _node = db.node(&[]).await;
    db.exec("SELECT chime.schedule('j', NULL, 'SELECT 1', every => '200 ms', starts_at => now(), ends_at => now() + '1 s', catch_up => 'all', jitter => '1 h')").await;
    db.until_text("SELECT state, next_run_at FROM chime.job_status", "done|").await;
    let offsets = "SELECT string_agg(extract(milliseconds FROM scheduled_for - starts_at)::int::text, ' ' ORDER BY r.id) FROM chime.runs r, chime.cron_jobs";
    assert_eq!(db.text(offsets).await, "0 200 400 600 800");
}

#[tokio::test]
async fn a_slot_that_cannot_start_within_its_grace_is_missed() {
    let db = Db::new().await;
    db.exec(CLOSE_GATE).await;
    let _node = db.node(&[]).await;
    db.exec(&format!(
        "SELECT chime.schedule('late', NULL, 'SELECT 1', run_at => now() - interval '1 h', misfire_grace => '1 min'),
                chime.schedule('held', NULL, '{BLOCKS}', misfire_grace => '300 ms'), chime.run_now('held')"
    ))
    .await;
    db.until(&count("status = 'running'", 1)).await;
    db.exec("UPDATE chime.cron_jobs SET run_at = now() WHERE name = 'held'").await;
    db.until_text(
        "SELECT job_name FROM chime.runs WHERE status = 'missed' AND error LIKE '%misfire_grace%' ORDER BY 1",
        "held\nlate",
    )
    .await;
    assert_eq!(
        db.text("SELECT state, last_status FROM chime.job_status WHERE name = 'late'").await,
        "failed|missed"
    );
}

#[tokio::test]
async fn shards_retry_on_their_own_and_hold_one_instance_together() {
    let db = Db::new().await;
    let _nodes = (db.node(&[]).await, db.node(&[]).await);
    db.exec("SELECT chime.schedule('j', NULL, 'SELECT 1 / (chime.shard() + chime.attempt() - 1) WHERE chime.shards() = 3', shards => 3, max_attempts => 2, retry_backoff => '200 ms')").await;
    db.exec("SELECT chime.run_now('j', '2020-01-01Z'), chime.run_now('j', '2020-01-02Z')").await;
    db.until(&count("status = 'succeeded'", 6)).await;
    let first =
        "SELECT shard, attempt, status FROM chime.runs WHERE scheduled_for = '2020-01-01Z' ORDER BY 1, 2";
    assert_eq!(db.rows(first).await, ["0|1|failed", "0|2|succeeded", "1|1|succeeded", "2|1|succeeded"]);
    let in_turn = "SELECT max(finished_at) FILTER (WHERE scheduled_for = '2020-01-01Z') <= min(started_at) FILTER (WHERE scheduled_for = '2020-01-02Z') FROM chime.runs";
    assert!(db.get::<bool>(in_turn).await);
}

#[tokio::test]
async fn five_jobs_in_a_group_of_one_all_run_and_never_overlap_on_three_nodes() {
    let db = Db::new().await;
    let _nodes = (db.node(&[]).await, db.node(&[]).await, db.node(&[]).await);
    db.exec("SELECT chime.set_group('g', 1);
             INSERT INTO chime.cron_jobs (every, concurrency_group, command) SELECT '100 ms', 'g', 'SELECT pg_sleep(0.04)' FROM generate_series(1, 5)")
        .await;
    db.until("SELECT count(*) = 5 FROM (SELECT FROM chime.runs WHERE status = 'succeeded' GROUP BY job_id HAVING count(*) >= 3) jobs").await;
    let overlapping = "SELECT a.id FROM chime.runs a, chime.runs b WHERE a.id <> b.id AND a.started_at <= b.started_at AND b.started_at < a.finished_at";
    assert_eq!(db.text(overlapping).await, "");
}

#[tokio::test]
async fn only_a_node_with_the_label_runs_the_job() {
    let db = Db::new().await;
    let _plain = db.node(&["--node-name", "plain"]).await;
    db.exec("SELECT chime.schedule('j', '@every 100ms', 'SELECT 1', run_on => 'GPU')").await;
    db.until(&count("status = 'missed'", 1)).await;
    assert_eq!(db.text("SELECT problem FROM chime.job_status").await, "no live node has the label \"gpu\"");
    let _labelled = db.node(&["--node-name", "labelled", "--label", "eu,gpu"]).await;
    db.until(&count("status = 'succeeded'", 3)).await;
    assert_eq!(db.text("SELECT DISTINCT node FROM chime.runs WHERE node IS NOT NULL").await, "labelled");
    assert_eq!(db.text(UNACCOUNTED).await, "");
}

#[tokio::test]
async fn on_change_decides_what_an_edit_does_to_a_run() {
    let db = Db::new().await;
    db.exec(CLOSE_GATE).await;
    let _node = db.node(&[]).await;
    db.exec(&format!(
        "INSERT INTO chime.cron_jobs (name, on_change, run_at, command)
         SELECT name, CASE name WHEN 'finishes' THEN 'finish' ELSE 'cancel' END, now(), '{BLOCKS}'
         FROM unnest('{{deleted,edited,finishes,paused,untouched}}'::text[]) name"
    ))
    .await;
    db.until(&count("status = 'running'", 5)).await;
    db.exec(
        "DELETE FROM chime.cron_jobs WHERE name IN ('deleted', 'finishes'); SELECT chime.pause('paused');
             UPDATE chime.cron_jobs SET command = CASE name WHEN 'edited' THEN 'SELECT 1' ELSE command END",
    )
    .await;
    db.until(&count("status = 'cancelled' AND error LIKE '%was ' || job_name || '%'", 3)).await;
    db.exec(OPEN_GATE).await;
    db.until_text(
        "SELECT job_name FROM chime.runs WHERE status = 'succeeded' ORDER BY 1",
        "finishes\nuntouched",
    )
    .await;
}

#[tokio::test]
async fn cancel_stops_a_run_for_good_and_retry_starts_the_next_attempt() {
    let db = Db::new().await;
    db.exec(CLOSE_GATE).await;
    let _node = db.node(&[]).await;
    db.exec(&format!("SELECT chime.schedule('j', NULL, '{BLOCKS}', max_attempts => 5), chime.run_now('j'), chime.run_now('j')")).await;
    db.until_text("SELECT id, status FROM chime.runs ORDER BY 1", "1|running\n2|pending").await;
    assert!(db.error("SELECT chime.retry(1)").await.message().contains("is running"));
    assert!(db.error("CALL chime.wait(1, '20 ms')").await.message().contains("still running"));
    assert!(db.error("SELECT chime.cancel(99)").await.message().contains("does not exist"));

    db.exec("SELECT chime.cancel(2), chime.cancel(1)").await;
    db.exec("CALL chime.wait(1)").await;
    assert_eq!(db.rows("SELECT status, error FROM chime.runs").await, ["cancelled|cancelled by app"; 2]);
    assert_eq!(db.text("SELECT chime.cancel(1)").await, "f");

    db.exec(OPEN_GATE).await;
    db.exec("CALL chime.wait(chime.retry(1))").await;
    assert_eq!(
        db.text("SELECT attempt, status FROM chime.runs WHERE series = 1 ORDER BY 1").await,
        "1|cancelled\n2|succeeded"
    );
    assert!(db.error("SELECT chime.retry(1)").await.message().contains("succeeded"));
}

#[tokio::test]
async fn pause_all_skips_slots_holds_one_shots_and_lets_run_now_work() {
    let db = Db::new().await;
    let _node = db.node(&[]).await;
    db.exec("SELECT chime.pause_all()").await;
    db.exec("SELECT chime.schedule('j', '@every 100ms', 'SELECT 1'), chime.schedule('once', NULL, 'SELECT 1', run_at => now())").await;
    db.until(&count("status = 'skipped' AND error LIKE '%pause_all%'", 3)).await;
    assert_eq!(db.run_now("j").await, "succeeded|1 row|");
    assert_eq!(db.text("SELECT origin FROM chime.runs WHERE started_at IS NOT NULL").await, "manual");
    assert!(
        db.get::<bool>("SELECT bool_and(enabled AND problem LIKE '%resume_all%') FROM chime.job_status")
            .await
    );

    db.exec("SELECT chime.resume_all()").await;
    db.until("SELECT count(DISTINCT job_name) = 2 FROM chime.runs WHERE status = 'succeeded' AND origin = 'schedule'").await;
    assert_eq!(db.text(UNACCOUNTED).await, "");
}

#[tokio::test]
async fn nine_in_the_morning_is_right_in_each_zone() {
    let db = Db::new().await;
    db.exec(&format!("ALTER DATABASE {} SET timezone = 'Pacific/Chatham'", db.name)).await;
    db.exec("INSERT INTO chime.cron_jobs (name, cron_expr, timezone, command) SELECT zone, '0 9 * * *', zone, 'SELECT 1' FROM unnest('{Asia/Kathmandu,America/New_York}'::text[]) zone").await;
    let _node = db.node(&[]).await;
    assert_eq!(
        db.rows("SELECT schedule, (next_run_at AT TIME ZONE name)::time FROM chime.job_status ORDER BY name")
            .await,
        ["at 09:00 every day (America/New_York)|09:00:00", "at 09:00 every day (Asia/Kathmandu)|09:00:00"]
    );
}
