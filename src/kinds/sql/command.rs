//! Runs one job's command on a session. Each of the job's statements is a message of its own, never spliced
//! into ours: a trailing comment would swallow the bookkeeping.

use std::fmt::Write;
use std::pin::pin;
use std::sync::{Arc, Mutex, OnceLock};

use futures::TryStreamExt;
use postgres_protocol::escape::escape_literal;
use tokio_postgres::{SimpleQueryMessage, SimpleQueryStream};

use super::session::{BEFORE_COMMIT, RESET, failure, first_value, notice_line};
use super::{Options, Session};
use crate::job::script::{Script, Statement};
use crate::kinds::{Failure, Run, Success};

/// Where PostgreSQL warns that it skipped a table for lack of permission. Unlike the text, it is never translated.
const SKIPPED_TABLE_ROUTINES: [&str; 2] = ["vacuum_is_relation_owner", "vacuum_is_permitted_for_relation"];

/// A job that silences warnings would silence that one too.
const HEAR_WARNINGS: &str = "SELECT pg_catalog.set_config('client_min_messages', 'warning', false)
                             WHERE pg_catalog.current_setting('client_min_messages') = 'error'";

pub(super) struct Command<'a> {
    session: &'a Session,
    run: &'a Run,
    options: &'a Options,
    tag_class: i32,
    fenced: bool,
    backend: OnceLock<i32>,
    skipped_table: Arc<Mutex<Option<String>>>,
}

impl<'a> Command<'a> {
    pub(super) fn new(
        session: &'a Session,
        run: &'a Run,
        options: &'a Options,
        tag_class: i32,
        fenced: bool,
    ) -> Self {
        Self {
            session,
            run,
            options,
            tag_class,
            fenced,
            backend: OnceLock::new(),
            skipped_table: Arc::default(),
        }
    }

    /// Known for a command that runs statement by statement, since that can let go of its tag.
    pub(super) fn backend(&self) -> Option<i32> {
        self.backend.get().copied()
    }

    /// Also returns whether the session was left clean.
    pub(super) async fn run(&self) -> (Result<Success, Failure>, bool) {
        let (output, skipped_table) = (self.run.output.clone(), Arc::clone(&self.skipped_table));
        self.session.send_notices_to(Some(Box::new(move |notice| {
            if notice.routine().is_some_and(|routine| SKIPPED_TABLE_ROUTINES.contains(&routine)) {
                *skipped_table.lock().expect("no panic under this lock") = Some(notice.message().to_owned());
            }
            output.line(&notice_line(&notice));
        })));

        let script = Script::parse(&self.run.started.command);
        let transactional = self.options.transaction.unwrap_or_else(|| script.is_transactional());
        let result = match refusal(&script, transactional) {
            Some(refusal) => return (Err(Failure::new(refusal)), true),
            None if transactional => self.run_as_transaction(&script).await,
            None => self.run_one_by_one(&script).await,
        };
        let clean = match &result {
            Ok(_) if transactional => true,
            Ok(_) => self.session.client.batch_execute(RESET).await.is_ok(),
            Err(_) => self.session.roll_back(RESET).await.is_ok(),
        };
        (result, clean)
    }

    /// Sends everything at once. After an error the server refuses the rest, so the first error is the cause.
    async fn run_as_transaction(&self, script: &Script<'_>) -> Result<Success, Failure> {
        // An isolation level must be set before the transaction's first query, which is ours.
        let (leading, rest) = script.statements.split_at(script.leading_sets());
        let (modes, sets): (Vec<_>, Vec<_>) = leading.iter().partition(|set| sets_transaction_mode(set));
        let mut begin = String::from("BEGIN");
        for mode in ["transaction_isolation", "transaction_read_only", "transaction_deferrable"] {
            if let Some((_, value)) =
                self.settings().find(|(name, _)| name.trim_start_matches("default_") == mode)
            {
                let _ = write!(begin, "; SET LOCAL {mode} = {}", escape_literal(&value));
            }
        }

        let mut replies = Vec::new();
        if modes.is_empty() {
            replies.push((self.send(&format!("{begin}; {}", self.introduction(true, true))).await?, None));
        } else {
            replies.push((self.send(&begin).await?, None));
            for mode in modes {
                replies.push((self.send(mode.text).await?, None));
            }
            replies.push((self.send(&self.introduction(true, true)).await?, None));
        }
        for statement in sets.into_iter().chain(rest) {
            if statement.maintains_named_tables() {
                replies.push((self.send(HEAR_WARNINGS).await?, None));
            }
            replies.push((self.send(statement.text).await?, Some(statement)));
            if resets_settings(statement) {
                replies.push((self.send(&self.introduction(true, false)).await?, None));
            }
        }
        replies.push((self.send(BEFORE_COMMIT).await?, None));
        if self.run.started.tenant.is_some() {
            // Whoever takes over from a frozen node cannot end another role's backend, and its locks.
            replies.push((self.send("SET LOCAL idle_in_transaction_session_timeout = '10s'").await?, None));
        }

        let mut counts = Vec::new();
        for (reply, statement) in replies {
            let count = row_count(reply).await?;
            counts.extend(statement.and_then(|statement| count_line(statement, count)));
        }
        counts.iter().for_each(|line| self.run.output.line(line));
        self.check_skipped_tables(script.statements.iter().any(Statement::maintains_named_tables))?;

        if self.fenced && self.run.started.tenant.is_some() {
            return self.session.commit_as_tenant(self.run).await.map_err(|error| failure(&error));
        }
        if self.fenced {
            return self.session.commit(self.run, RESET).await.map_err(|error| failure(&error));
        }
        row_count(self.send("COMMIT").await?).await.map(|_| Success::Done)
    }

    async fn run_one_by_one(&self, script: &Script<'_>) -> Result<Success, Failure> {
        let ask =
            async |sql: &str| self.session.client.simple_query(sql).await.map_err(|error| failure(&error));
        if let Some(Ok(pid)) = first_value(&ask(&self.introduction(false, true)).await?).map(str::parse) {
            self.backend.get_or_init(|| pid);
        }
        for statement in &script.statements {
            if statement.maintains_named_tables() {
                ask(HEAR_WARNINGS).await?;
            }
            let count = row_count(self.send(statement.text).await?).await?;
            count_line(statement, count).inspect(|line| self.run.output.line(line));
            self.check_skipped_tables(statement.maintains_named_tables())?;
            if resets_settings(statement) {
                ask(&self.introduction(false, false)).await?;
            }
        }
        // The two are the same only in a transaction's first statement.
        if first_value(&ask("SELECT pg_catalog.now() = pg_catalog.statement_timestamp()").await?) != Some("t")
        {
            return Err(Failure::new(
                "the command left a transaction open, which was rolled back. End it with COMMIT.",
            ));
        }
        Ok(Success::Done)
    }

    async fn send(&self, sql: &str) -> Result<SimpleQueryStream, Failure> {
        self.session.client.simple_query_raw(sql).await.map_err(|error| failure(&error))
    }

    /// Tags the backend with the run, and gives the session the run's context and perhaps the job's settings.
    fn introduction(&self, local: bool, with_settings: bool) -> String {
        let scope = if local { "xact_lock" } else { "lock" };
        let tag = self.run.id() & i64::from(i32::MAX);
        let mut sql = format!(
            "SELECT pg_catalog.pg_backend_pid(), pg_catalog.pg_try_advisory_{scope}_shared(({})::integer, {tag})",
            self.tag_class
        );
        let context =
            ("chime.run".to_owned(), serde_json::to_string(&self.run.started.context).expect("plain data"));
        let zone = self.run.started.timezone.clone().map(|zone| ("TimeZone".to_owned(), zone));
        let settings =
            zone.into_iter().chain(self.settings().filter(|(name, _)| !name.starts_with("transaction_")));
        for (name, value) in settings.filter(|_| with_settings).chain([context]) {
            let _ = write!(
                sql,
                ", pg_catalog.set_config({}, {}, {local})",
                escape_literal(&name),
                escape_literal(&value)
            );
        }
        sql
    }

    fn settings(&self) -> impl Iterator<Item = (String, String)> {
        self.options.settings.iter().map(|(name, value)| {
            (name.trim().to_lowercase(), value.as_str().map_or_else(|| value.to_string(), str::to_owned))
        })
    }

    fn check_skipped_tables(&self, tables_were_named: bool) -> Result<(), Failure> {
        match self.skipped_table.lock().expect("no panic under this lock").take() {
            Some(warning) if tables_were_named => {
                Err(Failure::new(format!("a table was skipped for lack of permission: {warning}")))
            }
            _ => Ok(()),
        }
    }
}

fn refusal(script: &Script<'_>, transactional: bool) -> Option<String> {
    script.statements.iter().find_map(|statement| {
        let text = statement.text.trim();
        if transactional && statement.controls_transaction() {
            Some(format!(r#""{text}" would end the job's transaction early. Remove it, or set "transaction": false in task_data."#))
        } else if statement.starts_with("copy") && (statement.has("stdin") || statement.has("stdout")) {
            Some(format!(r#""{text}" needs a client to copy from or to, and a job has none. Use a file on the server."#))
        } else {
            None
        }
    })
}

fn sets_transaction_mode(statement: &Statement<'_>) -> bool {
    statement.starts_with_any(&["set transaction", "set local transaction", "set session transaction"])
        || statement.has("transaction_isolation")
}

fn resets_settings(statement: &Statement<'_>) -> bool {
    statement.starts_with_any(&["reset all", "discard all"])
}

/// Discards the rows as they arrive.
async fn row_count(reply: SimpleQueryStream) -> Result<u64, Failure> {
    let (mut reply, mut count) = (pin!(reply), 0);
    while let Some(message) = reply.try_next().await.map_err(|error| failure(&error))? {
        if let SimpleQueryMessage::CommandComplete(rows) = message {
            count = rows;
        }
    }
    Ok(count)
}

fn count_line(statement: &Statement<'_>, count: u64) -> Option<String> {
    let counts_rows = count > 0
        || statement.starts_with_any(&["select", "insert", "update", "delete", "merge", "with", "table"]);
    counts_rows.then(|| format!("{count} {}", if count == 1 { "row" } else { "rows" }))
}
