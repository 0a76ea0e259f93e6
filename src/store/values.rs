//! Column types that the driver lacks, or would fail on. One odd row must not fail the page it is in.

use std::error::Error;

use bytes::{BufMut, BytesMut};
use chrono::{DateTime, TimeDelta};
use tokio_postgres::types::{FromSql, IsNull, ToSql, Type, accepts, to_sql_checked};

use crate::job::Time;
use crate::schedule::Columns;

type Fallible<T> = Result<T, Box<dyn Error + Sync + Send>>;

const DAY_MICROS: i64 = 86_400_000_000;

/// An `interval`, with days of 24 hours and months of 30 days, as PostgreSQL compares them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Interval(pub TimeDelta);

impl From<std::time::Duration> for Interval {
    fn from(duration: std::time::Duration) -> Self {
        Self(TimeDelta::from_std(duration).unwrap_or(TimeDelta::MAX))
    }
}

impl FromSql<'_> for Interval {
    fn from_sql(_: &Type, raw: &[u8]) -> Fallible<Self> {
        let raw: &[u8; 16] = raw.try_into()?;
        let micros = i64::from_be_bytes(raw[..8].try_into()?);
        let days = i64::from(i32::from_be_bytes(raw[8..12].try_into()?));
        let months = i64::from(i32::from_be_bytes(raw[12..].try_into()?));
        let total = (months * 30 + days).saturating_mul(DAY_MICROS).saturating_add(micros);
        let limit = 1000 * 366 * DAY_MICROS;
        Ok(Self(TimeDelta::microseconds(total.clamp(-limit, limit))))
    }

    accepts!(INTERVAL);
}

impl ToSql for Interval {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Fallible<IsNull> {
        out.put_i64(self.0.num_microseconds().ok_or("the interval is too long")?);
        out.put_i64(0);
        Ok(IsNull::No)
    }

    accepts!(INTERVAL);
    to_sql_checked!();
}

/// A `timestamptz`, held to the years 1 to 9999. That covers `infinity` too.
struct Bounded(Time);

impl FromSql<'_> for Bounded {
    fn from_sql(_: &Type, raw: &[u8]) -> Fallible<Self> {
        const YEAR_1: i64 = -62_135_596_800_000_000;
        const YEAR_2000: i64 = 946_684_800_000_000;
        const YEAR_10000: i64 = 253_402_300_800_000_000;
        let micros = i64::from_be_bytes(raw.try_into()?).saturating_add(YEAR_2000);
        Ok(Self(DateTime::from_timestamp_micros(micros.clamp(YEAR_1, YEAR_10000 - 1)).ok_or("out of range")?))
    }

    accepts!(TIMESTAMPTZ);
}

/// Reads a row's columns from left to right, which is quicker than by name and needs no numbers.
pub(super) struct Cells<'a> {
    row: &'a tokio_postgres::Row,
    next: usize,
}

impl<'a> Cells<'a> {
    pub(super) fn of(row: &'a tokio_postgres::Row) -> Self {
        Self { row, next: 0 }
    }

    pub(super) fn take<T: FromSql<'a>>(&mut self) -> Result<T, tokio_postgres::Error> {
        self.next += 1;
        self.row.try_get(self.next - 1)
    }

    /// NULL reads as the type's default.
    pub(super) fn or_default<T: FromSql<'a> + Default>(&mut self) -> Result<T, tokio_postgres::Error> {
        Ok(self.take::<Option<T>>()?.unwrap_or_default())
    }

    pub(super) fn time(&mut self) -> Result<Option<Time>, tokio_postgres::Error> {
        Ok(self.take::<Option<Bounded>>()?.map(|time| time.0))
    }

    pub(super) fn interval(&mut self) -> Result<Option<TimeDelta>, tokio_postgres::Error> {
        Ok(self.take::<Option<Interval>>()?.map(|interval| interval.0))
    }

    /// `cron_expr`, `every`, `run_at`, `timezone`, `starts_at`, `ends_at` and `schedule_set_at`.
    pub(super) fn schedule_columns(&mut self) -> Result<Columns<'a>, tokio_postgres::Error> {
        Ok(Columns {
            cron_expr: self.take()?,
            every: self.interval()?,
            run_at: self.time()?,
            timezone: self.take()?,
            starts_at: self.time()?,
            ends_at: self.time()?,
            set_at: self.time()?.unwrap_or_default(),
        })
    }
}

/// One field of each item, as an array parameter.
pub(super) fn column<'a, T, V>(items: &'a [T], field: impl Fn(&'a T) -> V) -> Vec<V> {
    items.iter().map(field).collect()
}
