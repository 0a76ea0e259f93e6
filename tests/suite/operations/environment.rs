use super::with_job;
use crate::support::{NodeProcess, pgchime};

#[tokio::test]
async fn a_copy_fires_nothing_for_another_environment_until_it_is_adopted() {
    let db = with_job("every => '100 ms'").await;
    let mut production = db.node(&["--environment", "Production"]).await;
    db.until("SELECT count(*) > 0 FROM hits").await;
    production.stop().await;
    db.exec("TRUNCATE hits; SELECT chime.run_now('j'), chime.backfill('j', now() - interval '1 minute')")
        .await;

    let start =
        |args: &[&str]| NodeProcess::spawn(pgchime().env("DATABASE_URL", &db.url).arg("run").args(args));
    let (staging, unnamed) = (start(&["--environment", "staging"]), start(&[]));
    assert!(staging.logged("belongs to environment").await.contains("chime.adopt('staging')"));
    unnamed.logged("belongs to environment").await;
    assert_eq!(db.text("SELECT (SELECT count(*) FROM hits), count(*) FROM chime.nodes").await, "0|0");

    db.exec("SELECT chime.adopt('staging')").await;
    db.until("SELECT count(*) > 0 FROM hits").await;
    assert_eq!(db.text("SELECT environment FROM chime.nodes").await, "staging");
}

#[tokio::test]
async fn adopting_stops_the_nodes_of_the_earlier_environment() {
    let db = with_job("every => '100 ms'").await;
    let node = db.node(&["--environment", "production"]).await;
    db.until("SELECT count(*) > 0 FROM hits").await;
    db.exec("SELECT chime.adopt('staging')").await;
    let adopted = db.text("SELECT clock_timestamp()").await;
    node.logged("belongs to environment").await;
    assert_eq!(db.text(&format!("SELECT id FROM chime.runs WHERE started_at > '{adopted}'")).await, "");
    assert_eq!(db.text("SELECT count(*) FROM chime.nodes").await, "0");
}
