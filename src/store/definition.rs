//! The columns of `chime.cron_jobs` that people write, as they are read and as they are patched.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Deserializer, Serialize};
use tokio_postgres::types::{ToSql, Type};

use super::json::Json;
use super::request_error::{Answer, RequestError};
use super::values::{Cells, Interval};
use crate::schedule::{Zone, parse_instant, parse_interval};

/// Each line is `column: type read = how it is read, type written = how it is bound`.
macro_rules! columns {
    ($($(#[$doc:meta])* $column:ident: $read:ty = $reader:ident, $written:ident = $binder:ident;)*) => {
        pub(super) const COLUMNS: &[&str] = &[$(stringify!($column)),*];

        /// What a job does and when. Intervals are text such as `1h30m`.
        #[derive(Clone, Debug, Serialize)]
        #[cfg_attr(feature = "web", derive(utoipa::ToSchema))]
        pub(crate) struct Definition {
            $($(#[$doc])* pub $column: $read,)*
        }

        impl Definition {
            /// Reads `COLUMNS`.
            pub(super) fn read(cells: &mut Cells<'_>) -> Answer<Self> {
                Ok(Self { $($column: cells.$reader()?,)* })
            }
        }

        /// Columns to write. One that is absent stays as it is, and null unsets it or restores its default.
        ///
        /// Setting one of `cron_expr`, `every` and `run_at` unsets the others. Intervals are text such as
        /// `90s`, `5 minutes` or `1h30m`. A time needs an offset, unless the job has a `timezone`.
        #[derive(Clone, Debug, Default, Deserialize)]
        #[serde(deny_unknown_fields)]
        #[cfg_attr(feature = "web", derive(utoipa::ToSchema))]
        pub(crate) struct JobPatch {
            $($(#[$doc])* #[serde(default, deserialize_with = "present")] pub $column: Option<Option<$written>>,)*
            /// Refuses an update unless the job is still at this version.
            pub version: Option<i64>,
        }

        impl JobPatch {
            fn bind(&self, assignments: &mut Assignments<'_>) -> Answer<()> {
                $(if let Some(value) = &self.$column {
                    assignments.$binder(stringify!($column), value.clone())?;
                })*
                Ok(())
            }
        }
    };
}

columns! {
    /// Unique. Generated when left out.
    name: String = take, String = text;
    description: Option<String> = take, String = text;
    /// Five or six cron fields, a macro such as `@daily`, or `@every 90s`.
    cron_expr: Option<String> = take, String = text;
    /// A fixed rate.
    every: Option<Interval> = take, String = interval;
    /// Run once, at this time.
    run_at: Option<DateTime<Utc>> = time, String = time;
    /// An IANA name. Unset means UTC.
    timezone: Option<String> = take, String = text;
    starts_at: Option<DateTime<Utc>> = time, String = time;
    ends_at: Option<DateTime<Utc>> = time, String = time;
    /// False pauses the job.
    enabled: bool = take, bool = boolean;
    /// `sql`, `http`, `shell`, `handler` or `agent`.
    kind: String = take, String = text;
    /// The SQL, URL, command line, handler name or instruction.
    command: String = take, String = text;
    /// The kind's options. Its `args` key holds the job's own parameters.
    task_data: Json = take, Json = json;
    timeout: Option<Interval> = take, String = interval;
    max_attempts: i32 = take, i32 = integer;
    retry_backoff: Interval = take, String = interval;
    /// `retry` or `fail`.
    on_crash: String = take, String = text;
    max_instances: i32 = take, i32 = integer;
    /// `queue`, `skip` or `replace`.
    overlap: String = take, String = text;
    /// `latest` or `all`.
    catch_up: String = take, String = text;
    misfire_grace: Option<Interval> = take, String = interval;
    jitter: Interval = take, String = interval;
    /// `finish` or `cancel`.
    on_change: String = take, String = text;
    shards: i32 = take, i32 = integer;
    concurrency_group: Option<String> = take, String = text;
    /// The label that a node needs to run the job.
    run_on: Option<String> = take, String = text;
    repair_window: Option<Interval> = take, String = interval;
    /// Opens the circuit breaker after this many failures in a row.
    suspend_after: Option<i32> = take, i32 = integer;
    suspend_for: Interval = take, String = interval;
    delete_after: Option<Interval> = take, String = interval;
    owner: String = take, String = text;
}

/// Tells a field that is null from one that is absent.
fn present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(field: D) -> Result<Option<T>, D::Error> {
    T::deserialize(field).map(Some)
}

impl JobPatch {
    /// `stored_zone` is the job's `timezone` so far.
    pub(super) fn assignments<'a>(&'a self, stored_zone: Option<&'a str>) -> Answer<Assignments<'a>> {
        let zone =
            self.timezone.as_ref().map_or(stored_zone, Option::as_deref).filter(|zone| !is_blank(zone));
        let mut assignments = Assignments { zone, columns: Vec::new(), values: Vec::new() };
        self.bind(&mut assignments)?;

        let schedules = [("cron_expr", &self.cron_expr), ("every", &self.every), ("run_at", &self.run_at)];
        if schedules.iter().any(|(_, value)| matches!(value, Some(Some(text)) if !is_blank(text))) {
            let unmentioned = schedules.iter().filter(|(_, value)| value.is_none());
            assignments.columns.extend(unmentioned.map(|&(column, _)| (column, "NULL".into())));
        }
        Ok(assignments)
    }
}

fn is_blank(text: &str) -> bool {
    text.trim().is_empty()
}

/// A patch as SQL: each column with its placeholder, and the values behind those.
pub(super) struct Assignments<'a> {
    zone: Option<&'a str>,
    pub columns: Vec<(&'static str, String)>,
    values: Vec<(Box<dyn ToSql + Send + Sync>, Type)>,
}

impl Assignments<'_> {
    pub(super) fn params(&self) -> Vec<(&(dyn ToSql + Sync), Type)> {
        self.values.iter().map(|(value, sql_type)| (&**value as _, sql_type.clone())).collect()
    }

    fn set(
        &mut self,
        column: &'static str,
        value: impl ToSql + Send + Sync + 'static,
        sql_type: Type,
    ) -> Answer<()> {
        self.values.push((Box::new(value), sql_type));
        let cast = if column == "task_data" { "::jsonb" } else { "" };
        self.columns.push((column, format!("${}{cast}", self.values.len())));
        Ok(())
    }

    fn text(&mut self, column: &'static str, value: Option<String>) -> Answer<()> {
        self.set(column, value, Type::TEXT)
    }

    fn boolean(&mut self, column: &'static str, value: Option<bool>) -> Answer<()> {
        self.set(column, value, Type::BOOL)
    }

    fn integer(&mut self, column: &'static str, value: Option<i32>) -> Answer<()> {
        self.set(column, value, Type::INT4)
    }

    fn json(&mut self, column: &'static str, value: Option<Json>) -> Answer<()> {
        self.text(column, value.map(|json| json.to_string()))
    }

    fn interval(&mut self, column: &'static str, value: Option<String>) -> Answer<()> {
        let parsed = value.filter(|text| !is_blank(text)).map(|text| parse_interval(&text)).transpose();
        let interval = parsed.map_err(|error| RequestError::invalid(column, error))?;
        self.set(column, interval.map(Interval), Type::INTERVAL)
    }

    fn time(&mut self, column: &'static str, value: Option<String>) -> Answer<()> {
        let time = value.filter(|text| !is_blank(text)).map(|text| read_time(column, &text, self.zone));
        self.set(column, time.transpose()?, Type::TIMESTAMPTZ)
    }
}

/// Reads the time given for `column`, which without an offset is local to `zone`.
pub(crate) fn read_time(column: &str, text: &str, zone: Option<&str>) -> Answer<DateTime<Utc>> {
    // An offset makes the zone irrelevant, so a job with a broken zone can still be given a time.
    parse_instant(text, None).or_else(|_| {
        let zone =
            zone.map(Zone::parse).transpose().map_err(|error| RequestError::invalid("timezone", error))?;
        parse_instant(text, zone.as_ref()).map_err(|error| RequestError::invalid(column, error))
    })
}
