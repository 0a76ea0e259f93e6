//! Two nodes' statements, interleaved by hand.

use super::*;
use crate::support::Db;

#[tokio::test]
async fn a_rival_start_cannot_leave_a_shard_of_a_begun_slot_open_to_being_superseded() {
    let db = Db::new().await;
    // A node that cannot run the job queues its slot. The test then acts under that node's lease.
    let mut node = db.node(&["--lease=1h"]).await;
    run_once(&db, "sharded", "SELECT", ", shards => 2, run_on => 'other'").await;
    db.until("SELECT count(*) = 2 FROM chime.active_runs WHERE not_before < 'infinity'").await;
    node.kill().await;
    db.until("SELECT count(*) = 0 FROM pg_stat_activity WHERE datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()").await;
    db.exec("UPDATE chime.leases SET labels = '{other}'").await;
    let start = |shard| {
        format!(
            "SELECT count(*) FROM chime.start_runs((SELECT node_id FROM chime.leases), 'sql',
                                                   ARRAY(SELECT id FROM chime.active_runs WHERE shard = {shard}), '{{1}}')"
        )
    };

    let rival = db.session().await;
    db.exec("BEGIN; SELECT FROM chime.progress FOR UPDATE").await;
    rival.exec("BEGIN").await;
    assert_eq!(rival.text(&start(1)).await, "0");
    assert_eq!(db.text(&start(0)).await, "1");
    db.exec("COMMIT").await;
    rival.exec("COMMIT").await;
    assert_eq!(db.text("SELECT shard FROM chime.active_runs WHERE unstarted").await, "");
}
