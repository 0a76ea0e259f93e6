//! A row's life, from its INSERT to its soft delete.

use crate::support::Db;

#[tokio::test]
async fn an_insert_fires_an_update_changes_it_and_a_soft_delete_stops_it() {
    let db = Db::new().await;
    let _node = db.node(&[]).await;
    db.exec("CREATE TABLE hits (word text, at timestamptz DEFAULT clock_timestamp())").await;
    db.exec("INSERT INTO chime.cron_jobs (name, every, command) VALUES ('j', '100 ms', $$INSERT INTO hits VALUES ('one')$$)").await;
    db.until("SELECT count(*) >= 3 FROM hits WHERE word = 'one'").await;

    db.exec("UPDATE chime.cron_jobs SET command = $$INSERT INTO hits VALUES ('two')$$").await;
    db.until("SELECT count(*) >= 3 FROM hits WHERE word = 'two'").await;

    db.exec("UPDATE chime.cron_jobs SET deleted_at = now()").await;
    let deleted_by = db.text("SELECT clock_timestamp()").await;
    db.exec(
        "INSERT INTO chime.cron_jobs (name, run_at, command) VALUES ('later', now() + '400 ms', 'SELECT')",
    )
    .await;
    db.until_text("SELECT name, state FROM chime.job_status", "later|done").await;
    assert_eq!(
        db.text(&format!("SELECT job_name FROM chime.runs WHERE started_at > '{deleted_by}'")).await,
        "later"
    );
    assert!(db.get::<bool>("SELECT count(*) = (SELECT count(*) FROM hits) FROM chime.runs WHERE job_name = 'j' AND status = 'succeeded'").await);
}
