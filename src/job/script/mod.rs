//! A SQL job's command as statements, and whether they make one transaction.

use lexer::{Lexer, Token};

mod lexer;
#[cfg(test)]
mod tests;

pub(crate) struct Script<'a> {
    pub statements: Vec<Statement<'a>>,
}

pub(crate) struct Statement<'a> {
    /// Without the closing semicolon.
    pub text: &'a str,
    tokens: Vec<Token<'a>>,
}

/// How `chime.run_batch` runs a statement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Batched {
    Write,
    /// Through a cursor, so that the server need not hold the rows.
    Query,
    /// `DO`, which has no row count.
    Block,
}

impl<'a> Script<'a> {
    pub(crate) fn parse(command: &'a str) -> Self {
        // Editors on Windows save a byte order mark, which the server would take for part of a word.
        let command = command.trim_start_matches('\u{feff}');
        let mut statements = Vec::new();
        let mut current = Statement { text: "", tokens: Vec::with_capacity(16) };
        let (mut start, mut parens, mut blocks) = (0, 0_usize, 0_usize);
        for (token, end) in Lexer::new(command) {
            match token {
                Token::Semicolon if parens == 0 && blocks == 0 => {
                    if !current.tokens.is_empty() {
                        let tokens = std::mem::take(&mut current.tokens);
                        statements.push(Statement { text: &command[start..end - 1], tokens });
                    }
                    start = end;
                    continue;
                }
                Token::Open => parens += 1,
                Token::Close => parens = parens.saturating_sub(1),
                // The body of a routine, BEGIN ATOMIC … END, holds semicolons of its own.
                _ if is(token, "atomic") && current.starts_with("create") && current.ends_with("begin") => {
                    blocks += 1
                }
                _ if blocks > 0 && is(token, "case") => blocks += 1,
                _ if blocks > 0 && is(token, "end") => blocks -= 1,
                _ => {}
            }
            current.tokens.push(token);
        }
        if !current.tokens.is_empty() {
            statements.push(Statement { text: &command[start..], ..current });
        }
        Self { statements }
    }

    /// Whether the command runs as one transaction when `task_data` does not say.
    pub(crate) fn is_transactional(&self) -> bool {
        let after_sets = &self.statements[self.leading_sets()..];
        let lone_call = matches!(after_sets, [only] if only.starts_with("call"));
        !lone_call && !self.statements.iter().any(|s| s.controls_transaction() || s.refuses_transaction())
    }

    pub(crate) fn leading_sets(&self) -> usize {
        self.statements.iter().take_while(|statement| statement.starts_with("set")).count()
    }

    /// Whether the command behaves the same inside `chime.run_batch` as on a session of its own.
    pub(crate) fn is_batchable(&self) -> bool {
        !self.statements.is_empty() && self.statements.iter().all(|statement| statement.batched().is_some())
    }
}

fn is(token: Token<'_>, keyword: &str) -> bool {
    matches!(token, Token::Word(word) if word.eq_ignore_ascii_case(keyword))
}

impl Statement<'_> {
    /// `phrase` is keywords with one space between them.
    pub(crate) fn starts_with(&self, phrase: &str) -> bool {
        let mut tokens = self.tokens.iter();
        phrase.split(' ').all(|keyword| tokens.next().is_some_and(|&token| is(token, keyword)))
    }

    pub(crate) fn starts_with_any(&self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| self.starts_with(phrase))
    }

    fn ends_with(&self, keyword: &str) -> bool {
        self.tokens.last().is_some_and(|&token| is(token, keyword))
    }

    pub(crate) fn has(&self, keyword: &str) -> bool {
        self.tokens.iter().any(|&token| is(token, keyword))
    }

    pub(crate) fn batched(&self) -> Option<Batched> {
        const WRITES: [&str; 4] = ["insert", "update", "delete", "merge"];
        let is_write = |word| WRITES.iter().any(|write| is(word, write));
        let has_outer = |keyword| self.outer_keywords().any(|word| is(word, keyword));
        let verb = match self.starts_with("with") {
            true => self.outer_keywords().find(|&word| is_write(word) || is(word, "select"))?,
            false => *self.tokens.first()?,
        };
        match is_write(verb) {
            true if has_outer("returning") => Some(Batched::Query),
            true => Some(Batched::Write),
            false if is(verb, "do") => Some(Batched::Block),
            false => (is(verb, "select") && !self.has_select_into()).then_some(Batched::Query),
        }
    }

    fn has_select_into(&self) -> bool {
        self.tokens
            .windows(2)
            .any(|pair| is(pair[1], "into") && !is(pair[0], "insert") && !is(pair[0], "merge"))
    }

    /// The tokens outside parentheses, less those that can only be names: after `AS` or a dot, or before `AS`.
    fn outer_keywords(&self) -> impl Iterator<Item = Token<'_>> {
        let (tokens, mut depth) = (&self.tokens, 0);
        tokens.iter().enumerate().filter_map(move |(place, &token)| {
            depth += i32::from(token == Token::Open) - i32::from(token == Token::Close);
            let is_name =
                tokens[..place].last().is_some_and(|&before| before == Token::Dot || is(before, "as"))
                    || tokens.get(place + 1).is_some_and(|&after| is(after, "as"));
            (depth == 0 && !is_name).then_some(token)
        })
    }

    /// Savepoints do not count: they work inside our transaction.
    pub(crate) fn controls_transaction(&self) -> bool {
        self.starts_with_any(&["begin", "start transaction", "commit", "end", "abort", "prepare transaction"])
            || self.starts_with("rollback") && !self.has("to")
    }

    fn refuses_transaction(&self) -> bool {
        const ALWAYS: &[&str] = &[
            "vacuum",
            "create index concurrently",
            "create unique index concurrently",
            "drop index concurrently",
            "create database",
            "drop database",
            "create tablespace",
            "drop tablespace",
            "alter system",
            "discard all",
        ];
        let reindexes_many = || {
            self.after_options()
                .first()
                .is_some_and(|&what| ["schema", "database", "system"].iter().any(|all| is(what, all)))
        };
        self.starts_with_any(ALWAYS)
            || self.starts_with("reindex") && (self.has("concurrently") || reindexes_many())
            || self.starts_with("cluster") && self.after_options().is_empty()
            || self.starts_with("alter table") && self.has("detach") && self.ends_with("concurrently")
            || self.starts_with("alter database") && self.has("tablespace")
            || self.starts_with("alter subscription") && self.has("refresh") && !self.has("false")
    }

    /// A `VACUUM` or `ANALYZE` of particular tables, rather than of all that the role may maintain.
    pub(crate) fn maintains_named_tables(&self) -> bool {
        self.starts_with_any(&["vacuum", "analyze", "analyse"]) && !self.after_options().is_empty()
    }

    /// What follows a maintenance command's keyword and its options.
    fn after_options(&self) -> &[Token<'_>] {
        const OPTIONS: [&str; 5] = ["full", "freeze", "verbose", "analyze", "analyse"];
        let rest = &self.tokens[1..];
        let options = match rest.first() {
            Some(Token::Open) => {
                rest.iter().position(|&token| token == Token::Close).map_or(0, |close| close + 1)
            }
            _ => rest.iter().take_while(|&&token| OPTIONS.iter().any(|option| is(token, option))).count(),
        };
        &rest[options..]
    }
}
