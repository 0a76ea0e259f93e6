//! Output: a table for a person, tab-separated lines for a pipe, JSON on request.
//!
//! Names, commands and output are other people's text, so no control character in them is ever printed.

use std::fmt::{self, Display};
use std::io::{self, IsTerminal, Write};

use chrono::{DateTime, SecondsFormat, SubsecRound, Utc};
use comfy_table::{ContentArrangement, Table, presets};
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::schedule::Zone;
use crate::store::Json;

/// The reader has gone, as `head` does. The process then ends quietly.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub(super) struct ClosedPipe;

/// Flatten it into a command's arguments.
#[derive(clap::Args, Clone, Copy)]
pub(super) struct Output {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl Output {
    /// Prints `items` as a JSON array, or each as a `row` under `headings`.
    pub(super) fn list<T: Serialize, const N: usize>(
        self,
        items: &[T],
        headings: [&str; N],
        row: impl Fn(&T) -> [String; N],
    ) -> anyhow::Result<()> {
        if self.json { json(&items) } else { table(headings, items.iter().map(row)) }
    }

    /// Prints a struct as JSON, or as its `fields`.
    pub(super) fn record(self, value: &impl Serialize) -> anyhow::Result<()> {
        if self.json {
            return json(value);
        }
        let Members(members) = serde_json::from_str(&serde_json::to_string(value)?)?;
        fields(members.iter().map(|(name, value)| {
            let plain = serde_json::from_str::<Option<String>>(value.as_str());
            let text = plain.map_or_else(|_| value.to_string(), Option::unwrap_or_default);
            let is_time =
                ["_at", "_since", "_through", "scheduled_for"].iter().any(|end| name.ends_with(end));
            (name.as_str(), text.parse::<DateTime<Utc>>().ok().filter(|_| is_time).map_or(text, time))
        }))
    }

    /// Prints `value` as JSON, or else the sentence.
    pub(super) fn done(self, value: &impl Serialize, sentence: impl Display) -> anyhow::Result<()> {
        if self.json { json(value) } else { text(&one_line(&sentence.to_string())) }
    }
}

/// A JSON object's members, in their order and with their numbers as written.
struct Members(Vec<(String, Json)>);

impl<'de> Deserialize<'de> for Members {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Members {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'de>>(mut self, mut map: M) -> Result<Self, M::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}

pub(super) fn is_terminal() -> bool {
    io::stdout().is_terminal()
}

/// On a terminal, aligned columns under headings. Otherwise one tab-separated line a row, without headings.
pub(super) fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> anyhow::Result<()> {
    let rows = rows.into_iter().map(|row| row.map(|cell| one_line(&cell)));
    if !is_terminal() {
        return write(&rows.map(|row| row.join("\t") + "\n").collect::<String>());
    }
    let mut table = Table::new();
    table.set_header(headings.map(str::to_uppercase)).add_rows(rows);
    write(&draw(table))
}

fn draw(mut table: Table) -> String {
    table.load_preset(presets::NOTHING);
    // A terminal that was never given a size, as in a container or in CI, has no columns to wrap to.
    if table.width() != Some(0) {
        table.set_content_arrangement(ContentArrangement::Dynamic);
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt() + "\n"
}

/// One row of a table that has no end.
pub(super) fn line<const N: usize>(cells: [String; N]) -> anyhow::Result<()> {
    write(&(cells.map(|cell| one_line(&cell)).join(if is_terminal() { "  " } else { "\t" }) + "\n"))
}

/// The start of a text's first line, for a cell.
pub(super) fn excerpt(text: &str) -> String {
    let text = text.trim();
    let start: String = text.lines().next().unwrap_or_default().chars().take(100).collect();
    if start.len() < text.len() { start + "..." } else { start }
}

/// Names and values, one pair a line. Empty values are left out.
pub(super) fn fields<'a>(pairs: impl IntoIterator<Item = (&'a str, String)>) -> anyhow::Result<()> {
    let pairs: Vec<_> = pairs.into_iter().filter(|(_, value)| !value.is_empty()).collect();
    if !is_terminal() {
        return table(["", ""], pairs.into_iter().map(|(name, value)| [name.into(), value]));
    }
    let width = pairs.iter().map(|(name, _)| name.len() + 2).max().unwrap_or(0);
    let indent = format!("\n{:width$}", "");
    let line = |(name, value): &(&str, String)| {
        format!("{name:width$}{}\n", lines(value.trim_end()).replace('\n', &indent))
    };
    write(&pairs.iter().map(line).collect::<String>())
}

/// One JSON value on one line.
pub(super) fn json(value: &impl Serialize) -> anyhow::Result<()> {
    // serde_json escapes only the controls below the space. The others can only be inside a string.
    let escape = |c: char| format!("\\u{:04x}", c as u32);
    // JSON that was kept as text may have line ends between its tokens.
    let text = serde_json::to_string(value)?.replace(['\n', '\r'], " ");
    write(&(replace(&text, |c| c > ' ' && is_control(c), escape) + "\n"))
}

/// Text that keeps its line ends and tabs, and ends a line.
pub(super) fn text(text: &str) -> anyhow::Result<()> {
    write(&(lines(text.strip_suffix('\n').unwrap_or(text)) + "\n"))
}

/// A line for the person, on standard error.
pub(super) fn note(text: impl Display) {
    // With standard error closed there is nobody to tell.
    let _ = writeln!(io::stderr(), "{}", lines(&text.to_string()));
}

/// In the reader's zone on a terminal, and RFC 3339 in UTC otherwise. Empty for none.
pub(super) fn time(time: impl Into<Option<DateTime<Utc>>>) -> String {
    match time.into() {
        None => String::new(),
        Some(time) if is_terminal() => Zone::system().format(time.trunc_subsecs(0)),
        Some(time) => time.to_rfc3339_opts(SecondsFormat::AutoSi, true),
    }
}

/// Empty for none.
pub(super) fn optional(value: &Option<impl Display>) -> String {
    value.as_ref().map(ToString::to_string).unwrap_or_default()
}

fn write(text: &str) -> anyhow::Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(ClosedPipe.into()),
        result => Ok(result?),
    }
}

/// Includes the marks that reverse the direction of the text after them.
fn is_control(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn one_line(text: &str) -> String {
    replace(text, is_control, |c| c.escape_default().to_string())
}

fn lines(text: &str) -> String {
    let unwanted = |c| is_control(c) && !matches!(c, '\n' | '\t');
    replace(&text.replace("\r\n", "\n"), unwanted, |c| c.escape_default().to_string())
}

fn replace(text: &str, unwanted: impl Fn(char) -> bool, escape: impl Fn(char) -> String) -> String {
    text.chars().fold(String::with_capacity(text.len()), |mut safe, c| {
        if unwanted(c) {
            safe.push_str(&escape(c));
        } else {
            safe.push(c);
        }
        safe
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_terminal_without_a_size_gets_unwrapped_rows() {
        let mut table = Table::new();
        table.set_width(0).add_row(["report", "every day"]);
        assert_eq!(draw(table), "report  every day\n");
    }
}
