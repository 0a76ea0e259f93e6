//! Expression + zone + instant → next instant. No I/O.
//!
//! [`Schedule`] is the slots of one job, and [`Recurrence`] the part of it that repeats.
//!
//! ```
//! use pgchime::schedule::{Columns, Schedule, parse_instant};
//!
//! let nightly = Schedule::new(Columns {
//!     cron_expr: Some("30 2 * * *"),
//!     timezone: Some("Europe/Berlin"),
//!     ..Columns::default()
//! })?;
//! assert_eq!(nightly.words(), "at 02:30 every day (Europe/Berlin)");
//!
//! let next = nightly.next_after(parse_instant("2026-01-10 12:00Z", None)?);
//! assert_eq!(next, Some(parse_instant("2026-01-11 01:30Z", None)?));
//! # Ok::<(), pgchime::schedule::ScheduleError>(())
//! ```

mod calendar;
mod cron;
mod error;
mod expression;
mod field;
mod instant;
mod interval;
mod slots;
#[cfg(test)]
mod tests;
mod times;
mod words;
mod zone;

pub use self::cron::Cron;
pub use error::ScheduleError;
pub use expression::{MAX_EXPRESSION_BYTES, Recurrence, warning};
pub use instant::parse_instant;
pub(crate) use interval::{format_interval, parse_interval};
pub use slots::{Columns, Schedule, Span};
pub use zone::{Zone, zone_data_version};

/// No slot is earlier than this Unix second, 1 January 4713 BC, about where PostgreSQL's times begin.
const FIRST_SECOND: i64 = -210_863_520_000;
/// No slot is later than this Unix second, the end of 9999, where RFC 3339 ends.
const LAST_SECOND: i64 = 253_402_300_799;
