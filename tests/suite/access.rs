//! Grants and row-level security, with no node running.

use crate::support::{Db, assert_has, server};

mod catalog;

#[tokio::test]
async fn a_role_manages_its_own_jobs_and_no_others() {
    let db = Db::new().await;
    let (alice, bob) = (db.granted_role("alice", "'{sql}'").await, db.granted_role("bob", "'{sql}'").await);
    bob.exec("SELECT chime.schedule('bobs', '@daily', 'SELECT 1')").await;
    let bobs_run: i64 = bob.get("SELECT chime.run_now('bobs')").await;
    alice
        .exec(
            "INSERT INTO chime.cron_jobs (name, command) SELECT 'j' || n, 'SELECT' FROM generate_series(1, 3) n ORDER BY n DESC;
             SELECT chime.schedule('j1', '@hourly', 'SELECT 2'), chime.pause('j2'), chime.unschedule('j3');
             SELECT chime.resume('j2'), chime.restore('j3'), chime.retry(id) FROM chime.run_now('j1') id WHERE chime.cancel(id);
             SELECT chime.cancel_backfill(chime.backfill('j1', now() - interval '1 day'));
             INSERT INTO chime.cron_jobs (id, name, command) SELECT id, name, 'SELECT 3' FROM chime.cron_jobs WHERE name = 'j2'
             ON CONFLICT (id) DO UPDATE SET command = excluded.command;
             UPDATE chime.cron_jobs SET description = 'mine'; DELETE FROM chime.cron_jobs WHERE name IN ('j3', 'bobs')",
        )
        .await;
    assert_eq!(alice.text("SELECT name FROM chime.job_status ORDER BY 1").await, "j1\nj2");

    for (attempt, message) in [
        ("INSERT INTO chime.cron_jobs (command, owner) VALUES ('SELECT', 'app')", "Only an admin sets owner"),
        ("UPDATE chime.cron_jobs SET owner = ' app'", "Only an admin sets owner"),
        (
            "INSERT INTO chime.cron_jobs (id, command) VALUES (1000, 'SELECT')",
            "only an admin may choose an id",
        ),
        ("SELECT chime.schedule('bobs', '@daily', 'SELECT 2')", "row-level security"),
        ("SELECT chime.pause('bobs')", "does not exist"),
        ("SELECT chime.run_now('bobs')", "does not exist"),
        ("SELECT chime.backfill('bobs', '2024-01-01')", "does not exist"),
        (&format!("SELECT chime.cancel({bobs_run})"), "does not exist"),
        (&format!("SELECT chime.retry({bobs_run})"), "does not exist"),
        ("SELECT chime.pause_all()", "permission denied"),
        ("SELECT chime.grant_access(current_user, '{http}')", "permission denied"),
        ("TRUNCATE chime.cron_jobs", "permission denied"),
    ] {
        assert_has(&alice.refusal(attempt).await, message);
    }
    assert!(!alice.refusal("SELECT chime.run_now('bob')").await.contains("bobs"));
    assert_eq!(bob.text("SELECT command, description, version FROM chime.cron_jobs").await, "SELECT 1||1");

    db.superuser().await.exec(&format!("ALTER ROLE {} BYPASSRLS", alice.name)).await;
    assert_has(
        &alice.refusal("UPDATE chime.cron_jobs SET command = 'x' WHERE name = 'bobs'").await,
        "may not write a job",
    );
}

#[tokio::test]
async fn a_write_is_held_to_the_owners_grant() {
    let db = Db::new().await;
    db.exec("SELECT chime.set_group('hers', 1), chime.set_group('theirs', 1)").await;
    let grant = "'{ SQL , http}', '{token}', '{API.test, *.hooks.test, one.test:8443}', groups => '{hers}'";
    let alice = db.granted_role("alice", grant).await;
    for url in [
        "https://api.test/x?k=$secret(Token)",
        "HTTP://u:p@Api.Test.:81",
        "https://a.b.hooks.test",
        "https://one.test:8443/",
    ] {
        alice.define("j", "http", url, r#"{"args": "$secret(NEVER_EXPANDED)"}"#).await;
    }
    alice.exec("UPDATE chime.cron_jobs SET concurrency_group = 'hers'").await;
    for (edit, message) in [
        ("kind = 'shell'", "the kind shell is for admins"),
        ("kind = 'handler'", "not granted the kind handler"),
        ("kind = 'agent'", "not granted the kind agent"),
        ("command = 'https://one.test/'", "not granted the host \"one.test:443\""),
        ("command = 'https://api.test@other.test/'", "not granted the host \"other.test:443\""),
        ("command = 'https://nothooks.test'", "not granted the host"),
        ("command = 'https://api.test/$secret(B)'", "not granted the secret \"B\""),
        (r#"task_data = '{"headers": {"A": "$SECRET( b )"}}'"#, "not granted the secret \"b\""),
        (r#"task_data = '{"headers": {"HOST": "other.test"}}'"#, "the header Host is for admins"),
        (r#"kind = 'sql', task_data = '{"connection": "$secret(TOKEN)"}'"#, "is for admins"),
        ("concurrency_group = 'theirs'", "not granted the concurrency group"),
    ] {
        let edit = format!("UPDATE chime.cron_jobs SET {edit}");
        assert_has(&alice.refusal(&edit).await, message);
        assert_has(&db.refusal(&edit).await, message);
    }
    assert_has(
        &db.refusal("UPDATE chime.cron_jobs SET owner = 'nobody'").await,
        "owner \"nobody\" is no role",
    );

    db.exec(&format!("SELECT chime.grant_access('{}')", alice.name.to_uppercase())).await;
    assert_has(
        &alice.refusal("UPDATE chime.cron_jobs SET command = 'https://api.test'").await,
        "the kind http",
    );
    alice.exec("SELECT chime.pause('j'), chime.unschedule('j')").await;
}

#[tokio::test]
async fn a_grant_reaches_members_and_ends_with_its_revocation() {
    let db = Db::new().await;
    let (team, member) = (db.granted_role("team", "'{sql}'").await, db.role("member").await);
    db.superuser().await.exec(&format!("GRANT {} TO {}", team.name, member.name)).await;
    member.exec(&format!("SELECT chime.schedule('own', NULL, 'SELECT'); SET ROLE {}", team.name)).await;
    member.exec("SELECT chime.schedule('shared', NULL, 'SELECT'); SELECT chime.run_now('shared')").await;
    assert_eq!(
        db.rows("SELECT owner FROM chime.cron_jobs ORDER BY name").await,
        [&*member.name, &*team.name]
    );

    for (call, message) in [
        ("grant_access('app')".into(), "is an admin"),
        ("grant_access('nobody')".into(), "does not exist"),
        (format!("grant_access('{}', '{{shell}}')", team.name), "for admins"),
        (format!("grant_access('{}', hosts => '{{https://a.test/}}')", team.name), "without a scheme"),
        (format!("grant_access('{}', '{{sql}}', read_only => true)", team.name), "takes no kinds"),
        (format!("revoke_access('{}')", member.name), "has no grant"),
    ] {
        assert_has(&db.refusal(&format!("SELECT chime.{call}")).await, message);
    }
    db.exec(&format!("SELECT chime.revoke_access('{}')", team.name)).await;
    assert_has(&member.refusal("TABLE chime.job_status").await, "permission denied");
    // It would fail if any privilege were left.
    db.superuser().await.exec(&format!("DROP ROLE {}", team.name)).await;
}

#[tokio::test]
async fn default_privileges_and_blanket_roles_open_nothing() {
    let db = Db::empty_on(server().await).await;
    let (favoured, writer) = (db.role("favoured").await, db.role("writer").await);
    for objects in ["TABLES", "SEQUENCES", "ROUTINES", "SCHEMAS"] {
        db.exec(&format!("ALTER DEFAULT PRIVILEGES GRANT ALL ON {objects} TO PUBLIC, {}", favoured.name))
            .await;
    }
    let db = db.migrate().await;
    assert_eq!(catalog::privileges(&db, &favoured.name).await, Vec::<String>::new());

    db.superuser().await.exec(&format!("GRANT pg_read_all_data, pg_write_all_data TO {}", writer.name)).await;
    for write in [
        "INSERT INTO chime.grants VALUES (current_user, false, '{sql}', '{}', '{}', '{}')",
        "INSERT INTO chime.active_runs (job_id, job_name, scheduled_for, status) VALUES (1, 'j', now(), 'pending')",
        "INSERT INTO chime.cron_jobs (command, owner) VALUES ('SELECT', 'app')",
        "INSERT INTO chime.cron_jobs (command) VALUES ('SELECT')",
    ] {
        assert_eq!(writer.error(write).await.code().code(), "42501", "{write}");
    }
}

#[tokio::test]
async fn look_alikes_in_a_roles_reach_are_never_used() {
    let db = Db::new().await;
    let alice = db.granted_role("alice", "'{sql}'").await;
    alice
        .exec(
            "CREATE TEMP TABLE grants AS SELECT current_user::text AS role, false AS read_only, '{handler}'::text[] AS kinds;
             CREATE TEMP TABLE pg_namespace AS SELECT 'chime'::name AS nspname, current_user::regrole::oid AS nspowner;
             CREATE TEMP TABLE new_rows (LIKE chime.cron_jobs);
             SET search_path = pg_temp, pg_catalog",
        )
        .await;
    db.exec("SELECT chime.schedule('admins', NULL, 'SELECT')").await;
    assert_eq!(alice.text("SELECT count(*) FROM chime.job_status").await, "0");
    assert_has(
        &alice.refusal("SELECT chime.schedule('j', NULL, 'x', 'handler')").await,
        "not granted the kind handler",
    );
}

#[tokio::test]
async fn policies_ask_once_for_a_query_and_not_for_each_row() {
    let db = Db::new().await;
    let per_row =
        r"SELECT tablename FROM pg_policies WHERE schemaname = 'chime' AND qual ~ '(?<!SELECT )chime\.\w+\('";
    assert_eq!(db.text(per_row).await, "");
}
