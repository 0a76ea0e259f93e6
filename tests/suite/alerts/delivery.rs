use std::sync::atomic::Ordering::Relaxed;

use super::{Hook, QUICK, with_channel};
use crate::support::smtp::SmtpServer;
use crate::support::{Db, NodeProcess, pgchime};

#[tokio::test]
async fn an_alert_is_kept_through_errors_and_a_restart_and_arrives_in_order() {
    let (db, hook) = with_channel().await;
    hook.status.store(503, Relaxed);
    let mut node = db.node(&QUICK).await;
    db.exec("SELECT chime.test_alert('ops'), chime.test_alert('ops')").await;
    let states = "SELECT status, error FROM chime.alerts ORDER BY id";
    db.until_text(states, "retrying|the server answered 503 Service Unavailable\npending|").await;

    hook.status.store(302, Relaxed);
    db.exec("UPDATE chime.alert_channels SET name = name").await;
    db.until("SELECT error LIKE '%would drop the message%' FROM chime.alerts WHERE id = 1").await;
    node.stop().await;

    hook.status.store(204, Relaxed);
    db.exec("UPDATE chime.alert_channels SET name = name").await;
    let _node = db.node(&QUICK).await;
    db.until_text(states, "delivered|\ndelivered|").await;
    let mut keys: Vec<_> = hook
        .calls()
        .iter()
        .map(|call| call.headers["idempotency-key"].to_str().unwrap().to_owned())
        .collect();
    keys.dedup();
    assert_eq!(keys, db.rows("SELECT key FROM chime.alerts ORDER BY id").await);

    db.exec("UPDATE chime.alert_log SET delivered_at = now() - interval '31 days' WHERE id = 1").await;
    db.until_text("SELECT id FROM chime.alerts", "2").await;
}

#[tokio::test]
async fn a_channel_that_hangs_delays_no_other_and_a_dead_nodes_claim_passes_on() {
    let (db, hook) = with_channel().await;
    db.exec(&format!("INSERT INTO chime.alert_channels (name, target) VALUES ('slow', '{}/hang')", hook.url))
        .await;
    let mut node = db.node(&QUICK).await;
    db.exec("SELECT chime.test_alert('slow')").await;
    hook.received(1).await;
    db.exec("SELECT chime.test_alert('ops')").await;
    let states = "SELECT status, attempts FROM chime.alerts ORDER BY id";
    db.until_text(states, "pending|1\ndelivered|1").await;

    node.kill().await;
    db.exec(&format!("DELETE FROM chime.leases; UPDATE chime.alert_channels SET target = '{}'", hook.url))
        .await;
    let _node = db.node(&QUICK).await;
    db.until_text(states, "delivered|2\ndelivered|1").await;
}

#[tokio::test]
async fn secrets_reach_the_web_hook_and_nothing_else() {
    let (db, hook) = (Db::new().await, Hook::start().await);
    hook.status.store(500, Relaxed);
    db.exec(
        r#"INSERT INTO chime.alert_channels VALUES ('ops', 'slack', '$secret(HOOK)', '{"X-Token": "is $secret(TOKEN)"}'),
                                                   ('unset', 'webhook', '$secret(NOTHING)', NULL);
           SELECT chime.test_alert('ops'), chime.test_alert('unset')"#,
    )
    .await;
    let mut command = pgchime();
    command.env("DATABASE_URL", &db.url).arg("run").args(QUICK).env("PGCHIME_SECRET_TOKEN", "hunter3");
    let url = hook.url.replace("//", "//me:p%40ss@");
    let node = NodeProcess::spawn(command.env("PGCHIME_SECRET_HOOK", format!("{url}/hunter2")));
    let call = hook.received(1).await.remove(0);
    assert_eq!((&*call.path, call.headers["x-token"].to_str().unwrap()), ("/hunter2", "is hunter3"));
    assert_eq!(call.headers["authorization"], "Basic bWU6cEBzcw==");
    assert_eq!(call.body["text"], format!("pgchime on `{}`:\nthis is a test alert", db.name));

    db.until("SELECT bool_and(status = 'retrying') FROM chime.alerts").await;
    let told = db.text("SELECT * FROM chime.alerts").await + &node.log();
    assert!(told.contains("Set PGCHIME_SECRET_NOTHING") && !told.contains("hunter"), "{told}");
}

#[tokio::test]
async fn mail_waits_for_a_node_that_can_send_it_and_a_flood_is_gathered() {
    let (db, smtp) = (Db::new().await, SmtpServer::start().await);
    db.exec(
        "INSERT INTO chime.alert_channels VALUES ('ops', 'email', 'a@example.com, b@example.com');
         INSERT INTO chime.alert_rules (channel, failures_in_a_row) VALUES ('ops', 1);
         INSERT INTO chime.cron_jobs (run_at, command) SELECT now(), 'SELECT 1 / 0' FROM generate_series(1, 30)",
    )
    .await;
    let _without_mail = db.node(&QUICK).await;
    db.until("SELECT count(*) = 30 AND bool_or(error LIKE '%--smtp-url%') FROM chime.alerts").await;
    db.exec("UPDATE chime.alert_channels SET name = 'renamed'").await;

    let _with_mail = db.node(&[&QUICK[..], &smtp.flags()].concat()).await;
    db.until("SELECT count(*) = 30 FROM chime.alerts WHERE status = 'delivered'").await;
    let [mail] = &smtp.mails()[..] else { panic!("{:?}", smtp.mails()) };
    assert_eq!(mail.to, ["a@example.com", "b@example.com"]);
    assert!(mail.text.contains("has failed, and 29 more"), "{}", mail.text);
    assert_eq!(mail.text.matches("division by zero").count(), 30);
}

#[tokio::test]
async fn a_node_pings_and_alerts_only_while_the_database_is_its_own() {
    let (db, hook) = with_channel().await;
    db.exec("SELECT chime.adopt('production'), chime.test_alert('ops')").await;
    let start = |name: &str| {
        let flags = [
            "--environment",
            name,
            "--ping-interval",
            "100ms",
            "--ping-url",
            &format!("{}/{name}", hook.url),
        ];
        NodeProcess::spawn(pgchime().env("DATABASE_URL", &db.url).arg("run").args(flags))
    };
    let stranger = start("staging");
    stranger.logged("not firing jobs").await;
    assert_eq!(db.text("SELECT attempts FROM chime.alerts").await, "0");
    let _node = start("production");
    assert!(hook.received(4).await.iter().all(|call| call.path != "/staging"));

    let refused = db.cli(&["run", "--ping-url", "monitor.example/hunter2"]).await;
    let error = String::from_utf8_lossy(&refused.stderr);
    assert!(error.contains("--ping-url is no HTTP URL") && !error.contains("hunter2"), "{error}");
}
