use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{Batched, Script};

fn texts(command: &str) -> Vec<&str> {
    Script::parse(command).statements.iter().map(|statement| statement.text.trim()).collect()
}

#[test]
fn only_a_real_semicolon_ends_a_statement() {
    let whole = [
        "SELECT ';'",
        "SELECT 'it''s; fine'",
        r"SELECT E'a\'; b'",
        r#"SELECT 1 AS ";""#,
        "SELECT $$;$$",
        "SELECT $a$ $$; $b$ $a$",
        "SELECT 1 /* ; /* ; */ ; */ + 1",
        "SELECT 1 -- ;\n + 1",
        "SELECT a$b$c, $1 FROM t",
        "CREATE RULE r AS ON INSERT TO t DO (NOTIFY a; NOTIFY b)",
        "CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT CASE WHEN true THEN 1 END; SELECT 2; END",
    ];
    for statement in whole {
        assert_eq!(texts(&format!("{statement}; VACUUM")), [statement, "VACUUM"]);
    }
    assert_eq!(texts("\u{feff};; SELECT '\\';\r\nSELECT 2; -- the end"), ["SELECT '\\'", "SELECT 2"]);
    assert_eq!(texts("SELECT 1; /* never closed"), ["SELECT 1", "/* never closed"]);
}

#[test]
fn a_command_is_one_transaction_unless_it_cannot_be() {
    let transactional = [
        "INSERT INTO a VALUES (1); DELETE FROM b",
        "SELECT 'VACUUM'; -- COMMIT",
        "ANALYZE t",
        "REFRESH MATERIALIZED VIEW CONCURRENTLY v",
        "REINDEX TABLE t",
        "CLUSTER t USING i",
        "SAVEPOINT s; SELECT 1; ROLLBACK TO s",
        "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; UPDATE t SET n = 1",
        "SELECT 1; CALL p()",
        "CALL p(); CALL q()",
        "DO $$ BEGIN PERFORM 1; END $$",
        "CREATE PROCEDURE p() BEGIN ATOMIC SELECT 1; END",
    ];
    let one_by_one = [
        "vacuum",
        "/* nightly */ VaCuUm (ANALYZE) t;",
        "INSERT INTO a VALUES (1); VACUUM a",
        "CREATE UNIQUE INDEX\n CONCURRENTLY i ON t (n)",
        "DROP INDEX CONCURRENTLY i",
        "REINDEX (CONCURRENTLY) TABLE t",
        "REINDEX (VERBOSE) SCHEMA s",
        "CLUSTER VERBOSE",
        "ALTER TABLE t DETACH PARTITION p CONCURRENTLY",
        "ALTER SYSTEM SET work_mem = '8MB'",
        "BEGIN; SELECT 1; COMMIT",
        "SELECT 1; END",
        "CALL p()",
        "SET work_mem = '8MB'; SET ROLE r; CALL p();",
    ];
    for command in transactional {
        assert!(Script::parse(command).is_transactional(), "{command}");
    }
    for command in one_by_one {
        assert!(!Script::parse(command).is_transactional(), "{command}");
    }
}

#[test]
fn queries_writes_and_blocks_are_batched() {
    let cases = [
        ("INSERT INTO t VALUES (1);", Some(Batched::Write)),
        ("delete from t", Some(Batched::Write)),
        ("SELECT f()", Some(Batched::Query)),
        ("UPDATE t SET n = 1 RETURNING *", Some(Batched::Query)),
        ("INSERT INTO t SELECT u.returning AS returning FROM u", Some(Batched::Write)),
        ("WITH gone AS (DELETE FROM u RETURNING *) INSERT INTO t SELECT * FROM gone", Some(Batched::Write)),
        ("WITH update AS (INSERT INTO t VALUES (1) RETURNING *) SELECT * FROM update", Some(Batched::Query)),
        ("WITH u AS (SELECT 1) SELECT * INTO t FROM u", None),
        ("DO $$ BEGIN END $$", Some(Batched::Block)),
        ("SELECT 1 INTO t", None),
        ("SET ROLE r", None),
        ("CALL p()", None),
    ];
    for (command, expected) in cases {
        assert_eq!(Script::parse(command).statements[0].batched(), expected, "{command}");
    }
    for (command, expected) in
        [("SELECT 1; DELETE FROM t", true), ("SELECT 1; SET ROLE r", false), ("-- nothing", false)]
    {
        assert_eq!(Script::parse(command).is_batchable(), expected, "{command}");
    }
}

#[test]
fn maintenance_of_named_tables_is_told_from_that_of_all() {
    for (command, named) in [
        ("VACUUM", false),
        ("VACUUM FULL ANALYZE", false),
        ("ANALYZE (VERBOSE)", false),
        ("VACUUM (FULL) t", true),
        (r#"ANALYZE "T""#, true),
    ] {
        assert_eq!(Script::parse(command).statements[0].maintains_named_tables(), named, "{command}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(2000) })]

    #[test]
    fn any_text_splits_into_pieces_of_itself(command in r#"([;'"$()\\/*eEé \n-]|begin atomic|create|end|€){0,30}"#) {
        let script = Script::parse(&command);
        script.is_transactional();
        script.is_batchable();
        for statement in &script.statements {
            prop_assert!(command.contains(statement.text) && !statement.text.trim().is_empty());
        }
    }
}
