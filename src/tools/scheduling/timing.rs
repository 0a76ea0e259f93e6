//! Turns a model's `at`, `cron` or `every` into a schedule, and a schedule into fire times.

use chrono::{DateTime, SecondsFormat, SubsecRound, TimeDelta, Utc};

use super::ToolResult;
use super::catalog::When;
use crate::schedule::{Columns, Schedule, Zone, parse_interval, warning};
use crate::store::read_time;

impl When {
    pub(super) fn is_given(&self) -> bool {
        self.at.is_some() || self.cron.is_some() || self.every.is_some()
    }

    /// `zone` is `timezone`, or else the job's own. A schedule that would never fire is refused.
    pub(super) fn schedule(&self, zone: Option<&str>, now: DateTime<Utc>) -> ToolResult<Schedule> {
        if [&self.at, &self.cron, &self.every].into_iter().flatten().count() != 1 {
            return Err(
                "give exactly one of `at` (once), `cron` (by the calendar) and `every` (a fixed rate)."
                    .into(),
            );
        }
        let schedule = Schedule::new(Columns {
            cron_expr: self.cron.as_deref(),
            every: self.every.as_deref().map(parse_interval).transpose()?,
            run_at: self.at.as_deref().map(|at| instant(at, zone, now)).transpose()?,
            timezone: zone,
            set_at: now,
            ..Columns::default()
        })?;
        if schedule.once().or(schedule.next_after(now)).is_none() {
            return Err(format!(
                "the schedule \"{}\" never fires. Check the day and month.",
                schedule.words()
            )
            .into());
        }
        Ok(schedule)
    }

    /// What is valid, but may not be what was meant.
    pub(super) fn warning(&self, zone: Option<&str>, users_zone: Zone) -> Option<String> {
        let cron = self.cron.as_deref()?;
        let zoneless = zone.is_none() && !cron.contains("TZ=") && !users_zone.is_utc();
        warning(cron).or(zoneless.then(|| {
            format!(
                "no `timezone` was given, so the hours are in UTC. The user's zone is {}.",
                users_zone.name()
            )
        }))
    }
}

fn instant(at: &str, zone: Option<&str>, now: DateTime<Utc>) -> ToolResult<DateTime<Utc>> {
    if let Some(delay) = at.trim().to_lowercase().strip_prefix("in ") {
        // Models copy the user's words.
        let unit = ["one ", "a ", "an "].iter().find_map(|one| delay.strip_prefix(one));
        let delay = &unit.map_or(delay.to_owned(), |unit| format!("1 {unit}"));
        let later = now.trunc_subsecs(3).checked_add_signed(parse_interval(delay)?);
        return later.ok_or_else(|| format!("at: {at:?} is too far away.").into());
    }
    let instant = read_time("at", at, zone)?;
    // A row with a past time runs at once. From a model, such a time is a wrong guess at the date.
    if instant < now - TimeDelta::minutes(1) {
        let now = local_time(now.trunc_subsecs(0), &Zone::utc());
        return Err(format!("at: {at:?} is in the past. It is now {now}. Give a later time.").into());
    }
    Ok(instant)
}

/// The coming slots, in the schedule's zone.
pub(super) fn fire_times(schedule: &Schedule, now: DateTime<Utc>, count: usize) -> Vec<String> {
    schedule.slots_after(now).take(count).map(|slot| local_time(slot, schedule.zone())).collect()
}

/// RFC 3339 with the zone's offset, which every tool reads back.
pub(super) fn local_time(instant: DateTime<Utc>, zone: &Zone) -> String {
    let seconds = (zone.to_local(instant) - instant.naive_utc()).num_seconds();
    let offset = chrono::FixedOffset::east_opt(seconds as i32).unwrap_or(*instant.fixed_offset().offset());
    instant.with_timezone(&offset).to_rfc3339_opts(SecondsFormat::Secs, true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_delay_may_be_in_the_users_words() {
        let now = DateTime::UNIX_EPOCH;
        for (at, seconds) in [("In one minute", 60), ("in an hour", 3600), ("in 10 minutes", 600)] {
            assert_eq!(instant(at, None, now).unwrap().timestamp(), seconds, "{at}");
        }
    }

    #[test]
    fn a_user_in_utc_is_not_warned_of_utc() {
        let when = When { at: None, cron: Some("0 9 * * *".into()), every: None, timezone: None };
        let warns = |zone| when.warning(None, Zone::parse(zone).unwrap()).is_some();
        assert_eq!(["UTC", "Etc/UTC", "Europe/London"].map(warns), [false, false, true]);
    }
}
