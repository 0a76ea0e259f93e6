//! `pgchime next`: the coming slots of an expression, with no database.

use std::io::{self, BufWriter, ErrorKind, IsTerminal, Write};

use crate::schedule::{Columns, Recurrence, Schedule, Zone, parse_instant, warning};
use anyhow::{Context, ensure};
use chrono::{DateTime, SecondsFormat, SubsecRound, Utc};

#[derive(clap::Args)]
pub(super) struct Args {
    /// A cron expression, a macro or an interval, in quotes: '30 2 * * *', @daily, '@every 90s'
    #[arg(allow_hyphen_values = true)]
    expr: String,

    /// An IANA time zone, such as Europe/Berlin. A CRON_TZ= prefix overrides it [default: UTC]
    #[arg(long, value_name = "ZONE")]
    timezone: Option<String>,

    /// List slots later than this time, which needs an offset or --timezone [default: now]
    #[arg(long, value_name = "TIME")]
    after: Option<String>,

    /// How many slots to list
    #[arg(long, value_name = "N", default_value_t = 5)]
    count: usize,
}

pub(super) fn run(args: Args) -> anyhow::Result<()> {
    let timezone = args.timezone.as_deref();
    // A row may leave its expression blank, but here that is a mistake.
    Recurrence::parse(&args.expr, timezone)?;
    let columns = Columns { cron_expr: Some(&args.expr), timezone, ..Columns::default() };
    let zone = *Schedule::new(columns)?.zone();
    let zone_is_named = timezone.is_some() || zone != Zone::utc();
    let after = match &args.after {
        Some(text) => parse_instant(text, zone_is_named.then_some(&zone)).context("--after")?,
        None => Utc::now().trunc_subsecs(0),
    };
    let schedule = Schedule::new(Columns { set_at: after, ..columns })?;
    ensure!(schedule.next_after(after).is_some(), "{:?} never fires after {}", args.expr, zone.format(after));
    if let Some(warning) = warning(&args.expr) {
        eprintln!("warning: {warning}");
    }

    let slots = schedule.slots_after(after).take(args.count);
    let stdout = io::stdout().lock();
    let reader = stdout.is_terminal().then(Zone::system);
    match print(BufWriter::new(stdout), &schedule, slots, reader) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => Ok(result?),
    }
}

/// One UTC instant a line. For a person, whose zone is `reader`, also the words and local times.
fn print(
    mut out: impl Write,
    schedule: &Schedule,
    slots: impl Iterator<Item = DateTime<Utc>>,
    reader: Option<Zone>,
) -> io::Result<()> {
    if reader.is_some() {
        writeln!(out, "{}\n", schedule.words())?;
    }
    let zone = schedule.zone();
    for slot in slots {
        write!(out, "{}", slot.to_rfc3339_opts(SecondsFormat::AutoSi, true))?;
        if let Some(reader) = reader {
            let local = |zone: &Zone| format!("{} {}", zone.to_local(slot).format("%a"), zone.format(slot));
            write!(out, "  {}", local(zone))?;
            if reader.to_local(slot) != zone.to_local(slot) {
                write!(out, "  (here: {})", local(&reader))?;
            }
        }
        writeln!(out)?;
    }
    out.flush()
}
