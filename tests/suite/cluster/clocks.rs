//! Nodes whose wall clock is wrong.

use super::*;
use crate::support::Db;

#[tokio::test]
#[ignore = "needs libfaketime"]
async fn a_wrong_or_stepping_clock_makes_nothing_early_twice_or_stolen() {
    let db = Db::new().await;
    let _right = db.node(&["--node-name=right"]).await;
    db.exec("SELECT pg_advisory_lock(1)").await;
    run_once(&db, "long", AT_GATE, "").await;
    until_waiting(&db, "advisory", 1).await;

    let folder = tempfile::tempdir().unwrap();
    let (offset_file, draft) = (folder.path().join("offset"), folder.path().join("draft"));
    let set_offset = |seconds: i32| {
        std::fs::write(&draft, format!("{seconds:+}")).unwrap();
        std::fs::rename(&draft, &offset_file).unwrap();
    };
    set_offset(300);
    let library = format!("/usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", std::env::consts::ARCH);
    assert!(std::fs::exists(&library).unwrap(), "{library} is missing");
    let mut command = pgchime();
    command.env("LD_PRELOAD", library).env("FAKETIME_TIMESTAMP_FILE", &offset_file);
    command.env("FAKETIME_NO_CACHE", "1").env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
    command.env("DATABASE_URL", &db.url).args(["run", "--node-name=wrong", "--label=wrong"]);
    let _wrong = NodeProcess::spawn(&mut command).ready().await;
    let leases = db.text("SELECT id FROM chime.nodes ORDER BY id").await;
    add_tickers(&db, 6).await;
    db.exec("UPDATE chime.cron_jobs SET run_on = 'wrong' WHERE name = 'tick-1'").await;

    for offset in [300, 3600, -3600, -300] {
        set_offset(offset);
        let skew =
            "SELECT round(extract(epoch FROM clock_skew) / 60) * 60 FROM chime.nodes WHERE name = 'wrong'";
        db.until_text(skew, &offset.to_string()).await;
        assert_ticking(&db).await;
    }
    assert_eq!(db.text("SELECT id FROM chime.nodes ORDER BY id").await, leases);
    db.exec("SELECT pg_advisory_unlock(1)").await;
    until_runs(&db, "long", "succeeded@right").await;
}
