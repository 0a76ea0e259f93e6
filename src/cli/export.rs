//! `pgchime export`.

use std::fmt::Write;

use serde_json::Value;

use super::database::Database;
use super::print;
use crate::store::export::ExportedJob;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The jobs to print [default: all]
    #[arg(value_name = "JOB")]
    names: Vec<String>,
}

pub(super) async fn run(args: Args, database: &Database) -> anyhow::Result<()> {
    let export = database.store().await?.export(&args.names).await?;
    let mut sql = String::from(
        "-- pgchime jobs. Running this creates them or sets them back to these values, and leaves other jobs alone.\n",
    );
    for (name, max_running) in &export.groups {
        write!(sql, "\nSELECT chime.set_group({}, {max_running});\n", literal(name))?;
    }
    // In another database, a one-shot whose time has passed would run again at once.
    let (spent, jobs): (Vec<_>, Vec<_>) =
        export.jobs.iter().partition(|job| job.spent && args.names.is_empty());
    sql.extend(jobs.iter().map(|job| upsert(&export.columns, job)));
    if let Some(example) = spent.first() {
        let (count, name) = (spent.len(), &example.name);
        print::note(format_args!(
            "left out {count} one-shot(s) that have had their run, such as \"{name}\"; name one to export it"
        ));
    }
    print::text(&sql)
}

/// Lists the columns that differ from their defaults. On conflict, the others go back to theirs.
fn upsert(columns: &[String], job: &ExportedJob) -> String {
    let value = |value: &Value| value.as_str().map_or_else(|| value.to_string(), literal);
    let given = columns.iter().zip(&job.values).filter(|(_, value)| !value.is_null());
    let (names, values): (Vec<_>, Vec<_>) = given.map(|(name, given)| (name.as_str(), value(given))).unzip();
    let is_reset = |column: &&String| *column != "name" && (*column != "owner" || names.contains(&"owner"));
    let resets: Vec<_> =
        columns.iter().filter(is_reset).map(|column| format!("{column} = excluded.{column}")).collect();
    format!(
        "\nINSERT INTO chime.cron_jobs ({})\nVALUES ({})\nON CONFLICT (name) DO UPDATE SET {}, deleted_at = NULL;\n",
        names.join(", "),
        values.join(", "),
        resets.join(", ")
    )
}

/// The most readable quoting that survives a terminal, an editor and any `standard_conforming_strings`.
fn literal(text: &str) -> String {
    let is_hidden = |c: char| !"\n\t'\"\\".contains(c) && c.escape_debug().len() > 1;
    if !text.contains(is_hidden) {
        if !text.contains(['\'', '\\']) {
            return format!("'{text}'");
        } else if !text.contains("$job") {
            return format!("$job${text}$job$");
        }
    }
    let escaped = text.chars().map(|c| match c {
        '\'' | '\\' => format!("{c}{c}"),
        '\r' => r"\r".into(),
        c if is_hidden(c) => format!(r"\U{:08x}", u32::from(c)),
        c => c.into(),
    });
    format!("E'{}'", escaped.collect::<String>())
}
