//! The SQL in the README and in `docs/`, typed into psql as a reader would.

use std::path::{Path, PathBuf};

use pgchime::connect::PrivateServer;
use tokio::process::Command;

use crate::support::{Db, NodeProcess};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
/// The tables and jobs that the pages take for granted.
const GIVEN: &str = "
    CREATE TABLE users (id bigint);
    CREATE TABLE orders (id bigint);
    CREATE TABLE events AS
        SELECT n::bigint AS id, (n % 7)::bigint AS user_id, now() - n * interval '2 minutes' AS created_at
        FROM generate_series(1, 25000) n;";
const GIVEN_JOBS: &str = "SELECT chime.schedule(name, '@daily', 'SELECT') FROM unnest('{report, sync, nightly-vacuum}'::text[]) name";

/// A server of its own, because the pages name roles.
async fn server() -> PrivateServer {
    let server = PrivateServer::builder().tcp(true).setting("fsync", "off").start().await.unwrap();
    let roles =
        ["reporting", "billing", "grafana", "marketing"].map(|role| format!("CREATE ROLE {role} LOGIN;"));
    let admin = Db::empty_on(&server).await.superuser().await;
    admin.exec(&format!("{} ALTER ROLE app CREATEROLE", roles.concat())).await;
    server
}

fn sql_of(page: &Path) -> String {
    let text = std::fs::read_to_string(page).unwrap();
    text.split("```sql\n").skip(1).map(|block| block.split_once("```").expect("the block ends").0).collect()
}

/// The node starts no scheduled slot, so that no example calls its made-up host.
async fn type_in(server: &PrivateServer, page: &Path) -> (Db, NodeProcess) {
    let (db, sql) = (Db::empty_on(server).await, sql_of(page));
    let node = db.node(&["--manual-only"]).await;
    db.exec(GIVEN).await;
    if page.ends_with("operations.md") || page.ends_with("alerts.md") {
        db.exec(GIVEN_JOBS).await;
    }
    let script = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&script, sql).unwrap();
    let mut psql = Command::new(server.bin_dir().join("psql"));
    psql.args(["--no-psqlrc", "--set=ON_ERROR_STOP=1", &db.url, "--file"]).arg(script.path());
    let output = psql.output().await.unwrap();
    assert!(output.status.success(), "{}: {}", page.display(), String::from_utf8_lossy(&output.stderr));
    (db, node)
}

#[tokio::test]
async fn every_page_runs_without_an_error() {
    let docs = Path::new(ROOT).join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let pages: Vec<PathBuf> = docs
        .chain([Path::new(ROOT).join("README.md")])
        .filter(|page| page.is_file() && !sql_of(page).is_empty())
        .collect();
    assert!(pages.len() >= 9, "{pages:?}");
    let server = server().await;
    for page in pages {
        type_in(&server, &page).await;
    }
}

#[tokio::test]
async fn the_recipes_do_their_work() {
    let server = server().await;
    let (db, _node) = type_in(&server, &Path::new(ROOT).join("docs/recipes.md")).await;
    db.until_text("SELECT succeeded, remaining FROM chime.backfills", "30|0").await;
    assert!(db.get::<bool>("SELECT count(*) = 30 AND min(events) >= 690 FROM daily_counts").await);

    db.exec("INSERT INTO events VALUES (25001, 99, now())").await;
    for job in ["refresh-events-per-user", "rotate-readings", "remind-42-trial", "copy-events"] {
        let run = db.run_now(job).await;
        assert!(run.starts_with("succeeded"), "{job}: {run}");
    }
    assert_eq!(db.text("SELECT count FROM events_per_user WHERE user_id = 99").await, "1");
    assert_eq!(db.text("SELECT count(*) FROM pg_inherits WHERE inhparent = 'readings'::regclass").await, "8");
    assert_eq!(db.text("TABLE outbox").await, "42|Your trial ends tomorrow.");
    assert_eq!(db.text("SELECT count(*), count(DISTINCT id) FROM event_copies").await, "25001|25001");
}
