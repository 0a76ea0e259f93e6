//! Tries everything that the catalog lists in the schema, so that a new object is covered at once.

use crate::support::{Db, Role, Sql, assert_has};

/// Every privilege that a role has on the schema and its objects, as `PRIVILEGE name`.
pub(super) async fn privileges(db: &Db, role: &str) -> Vec<String> {
    db.rows(&format!(
        "SELECT p || ' ' || relname FROM pg_class c, unnest('{{SELECT,INSERT,UPDATE,DELETE,TRUNCATE,TRIGGER,REFERENCES}}'::text[]) p
         WHERE relnamespace = 'chime'::regnamespace AND relkind IN ('r', 'v', 'm', 'p', 'S')
           AND CASE WHEN p IN ('DELETE', 'TRUNCATE', 'TRIGGER') THEN has_table_privilege('{role}', c.oid, p)
                    ELSE has_any_column_privilege('{role}', c.oid, p) END
         UNION SELECT 'EXECUTE ' || proname FROM pg_proc
         WHERE pronamespace = 'chime'::regnamespace AND has_function_privilege('{role}', oid, 'EXECUTE')
         UNION SELECT p || ' chime' FROM unnest('{{USAGE,CREATE}}'::text[]) p WHERE has_schema_privilege('{role}', 'chime', p)
         ORDER BY 1"
    ))
    .await
}

/// A name, and a statement that reads or writes that table or view, or calls that routine. Arguments aim
/// at the job `hidden`, whose id is 1, and at its first run and backfill.
const ATTEMPTS: &str = "
    SELECT relname, format(statement, c.oid::regclass, first.attname)
    FROM pg_class c JOIN pg_attribute first ON first.attrelid = c.oid AND first.attnum = 1, unnest(ARRAY[
        'SELECT t::text FROM %s t', 'SELECT %2$I FROM %1$s', 'INSERT INTO %s DEFAULT VALUES', 'UPDATE %s SET %I = DEFAULT',
        'DELETE FROM %s WHERE true', 'TRUNCATE %s']) statement
    WHERE relnamespace = 'chime'::regnamespace AND relkind IN ('r', 'v', 'm', 'p')
    UNION ALL
    SELECT proname, format('%s chime.%I(%s)', CASE prokind WHEN 'p' THEN 'CALL' ELSE 'SELECT' END, proname, (
        SELECT string_agg(CASE WHEN provariadic <> 0 AND n = pronargs THEN 'VARIADIC ' ELSE '' END || format('%L::%s',
            CASE type::regtype::text WHEN 'text' THEN 'hidden' WHEN 'bigint' THEN '1' WHEN 'boolean' THEN 'false'
                 WHEN 'timestamp with time zone' THEN '2024-01-01' WHEN 'interval' THEN '0' END, type::regtype), ', ' ORDER BY n)
        FROM unnest(proargtypes::oid[]) WITH ORDINALITY a (type, n) WHERE n <= pronargs - pronargdefaults OR prokind = 'p'))
    FROM pg_proc WHERE pronamespace = 'chime'::regnamespace";

/// Everything in the schema's tables.
async fn contents(db: &Db) -> String {
    db.text(
        "SELECT query_to_xml(format('SELECT t::text FROM %s t ORDER BY 1', oid::regclass), true, true, '') FROM pg_class
         WHERE relnamespace = 'chime'::regnamespace AND relkind = 'r' ORDER BY relname",
    )
    .await
}

/// Makes every attempt, and returns the name and the answer of those that were not refused for lack of a privilege.
async fn attempt_all(db: &Db, role: &Role) -> Vec<(String, String)> {
    let mut answers = Vec::new();
    for line in db.rows(ATTEMPTS).await {
        let (name, statement) = line.split_once('|').unwrap();
        let answer = match role.0.simple_query(statement).await {
            Ok(messages) => {
                let rows = messages.iter().filter_map(|message| match message {
                    tokio_postgres::SimpleQueryMessage::Row(row) => row.get(0),
                    _ => None,
                });
                rows.collect()
            }
            Err(error) => {
                let error = error.as_db_error().unwrap();
                assert!(!["42883", "42601"].contains(&error.code().code()), "{statement}: {error}");
                match error.message().strip_prefix("permission denied for ") {
                    // What is open must not fail on something behind it that is closed.
                    Some(object) => {
                        let reads = statement.starts_with("SELECT") || statement.starts_with("CALL");
                        assert!(
                            !reads || object == "schema chime" || object.ends_with(name),
                            "{statement}: {error}"
                        );
                        continue;
                    }
                    None => error.to_string(),
                }
            }
        };
        answers.push((name.to_owned(), answer));
    }
    answers
}

async fn leave_traces(db: &Db, owner: &Sql) {
    let (mut node, _passwords) = db.node_for_roles(&[]).await;
    owner.exec("SELECT chime.schedule('hidden', '0 0 1 1 *', 'SELECT classified')").await;
    assert_has(&owner.run_now("hidden").await, "classified");
    owner.exec("SELECT chime.backfill('hidden', '2024-01-01', '2024-01-02')").await;
    db.applied().await;
    node.stop().await;
    owner.exec(r#"UPDATE chime.cron_jobs SET description = 'classified'; SELECT chime.run_now('hidden', args => '"classified"')"#).await;
    db.exec(
        "INSERT INTO chime.transcripts SELECT 1, owner, 'classified', 0, 0, 0, '[]' FROM chime.cron_jobs",
    )
    .await;
}

#[tokio::test]
async fn every_object_holds_against_an_ungranted_a_granted_and_a_read_only_role() {
    let db = Db::new().await;
    leave_traces(&db, &*db.granted_role("victim", "'{sql}'").await).await;
    let (stranger, tenant) = (db.role("stranger").await, db.granted_role("tenant", "'{sql}'").await);
    let monitor = db.granted_role("monitor", "read_only => true").await;
    let before = contents(&db).await;

    assert_eq!(privileges(&db, &stranger.name).await, Vec::<String>::new());
    assert_eq!(attempt_all(&db, &stranger).await, []);

    for (name, answer) in attempt_all(&db, &tenant).await {
        assert!(!answer.contains("classified") && !answer.contains("victim"), "{name} shows: {answer}");
    }
    for table in db.rows("SELECT attrelid::regclass FROM pg_attribute WHERE attname = 'job_id' AND attrelid::regclass::text LIKE 'chime.%'").await {
        if let Ok(row) = tenant.0.query_typed_one(&format!("SELECT count(*) FROM {table}"), &[]).await {
            assert_eq!(row.get::<_, i64>(0), 0, "{table}");
        }
    }

    let seen = attempt_all(&db, &monitor).await;
    for view in ["cron_jobs", "job_status", "runs", "job_changes", "backfills", "transcripts", "grants"] {
        let shows = |answer: &str| ["hidden", "victim"].iter().any(|word| answer.contains(word));
        assert!(seen.iter().any(|(name, answer)| name == view && shows(answer)), "{view}");
    }
    assert_eq!(contents(&db).await, before);

    let writes = async |role: &Role| {
        let mut all = privileges(&db, &role.name).await;
        all.retain(|held| !held.starts_with("SELECT") && !held.starts_with("EXECUTE"));
        all.join(", ")
    };
    assert_eq!(writes(&tenant).await, "DELETE cron_jobs, INSERT cron_jobs, UPDATE cron_jobs, USAGE chime");
    assert_eq!(writes(&monitor).await, "USAGE chime");
}

#[tokio::test]
async fn what_grants_open_exists_and_is_guarded() {
    let db = Db::new().await;
    let unknown = "SELECT name FROM chime.opened(false)
                   EXCEPT SELECT relname FROM pg_class WHERE relnamespace = 'chime'::regnamespace
                   EXCEPT SELECT proname FROM pg_proc WHERE pronamespace = 'chime'::regnamespace";
    assert_eq!(db.text(unknown).await, "");
    let without_policy = "SELECT relname FROM pg_class c JOIN chime.opened(false) o ON o.name = relname
                          WHERE relnamespace = 'chime'::regnamespace AND relkind = 'r' AND NOT EXISTS (SELECT FROM pg_policy WHERE polrelid = c.oid)";
    assert_eq!(db.text(without_policy).await, "");
    let owners_rights = "SELECT relname FROM pg_class c JOIN chime.opened(false) o ON o.name = relname
                         WHERE relnamespace = 'chime'::regnamespace AND relkind = 'v' AND (reloptions::text LIKE '%security_invoker%') IS NOT TRUE
                         ORDER BY 1";
    assert_eq!(db.rows(owners_rights).await, ["handlers", "node_history", "nodes", "task_options"]);
    let open_search_path =
        "SELECT proname FROM pg_proc WHERE pronamespace = 'chime'::regnamespace AND prosecdef
                            AND ('search_path=pg_catalog, pg_temp' = ANY (proconfig)) IS NOT TRUE";
    assert_eq!(db.text(open_search_path).await, "");
}
