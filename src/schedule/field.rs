//! The grammar of one cron field. `chime.check_cron_field` is its twin in SQL.

use super::calendar::{Calendar, LAST};
use super::error::{Quoted, ScheduleError};

pub(super) const FIELD_ORDER: &str = "The fields are: [second] minute hour day month weekday.";

pub(super) const MONTH_NAMES: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];
pub(super) const WEEKDAY_NAMES: [&str; 7] =
    ["Sunday", "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"];

/// One of the six positions in an expression.
pub(super) struct Field {
    name: &'static str,
    min: u32,
    max: u32,
    /// The number of distinct values. For weekdays it is one short of the range, as 7 is 0.
    size: u32,
    names: &'static [&'static str],
    wildcards: &'static [&'static str],
    rule: &'static str,
}

pub(super) const SECOND: Field = Field::of_clock("second", 60, "Seconds run from 0 to 59.");
pub(super) const MINUTE: Field = Field::of_clock("minute", 60, "Minutes run from 0 to 59.");
pub(super) const HOUR: Field = Field::of_clock("hour", 24, "Hours run from 0 to 23.");
const DAY: Field = Field {
    name: "day",
    min: 1,
    max: 31,
    size: 31,
    names: &[],
    wildcards: &["*", "?"],
    rule: "Days run from 1 to 31; L is the last, and 15W the Monday to Friday nearest the 15th.",
};
const MONTH: Field = Field {
    name: "month",
    min: 1,
    max: 12,
    size: 12,
    names: &MONTH_NAMES,
    wildcards: &["*"],
    rule: "Months run from 1 to 12, or JAN to DEC.",
};
const WEEKDAY: Field = Field {
    name: "weekday",
    min: 0,
    max: 7,
    size: 7,
    names: &WEEKDAY_NAMES,
    wildcards: &["*", "?"],
    rule: "Weekdays run from 0 (Sunday) to 7, or SUN to SAT; 5L is the last Friday, and 5#1 to 5#5 count Fridays.",
};

/// What is wrong with one item of a field's list.
enum Fault {
    Syntax,
    Range,
    Step,
}

impl Field {
    const fn of_clock(name: &'static str, size: u32, rule: &'static str) -> Self {
        Self { name, min: 0, max: size - 1, size, names: &[], wildcards: &["*"], rule }
    }

    /// The values that `text` names, as a bit mask. `expr` is for messages.
    pub(super) fn parse(&self, text: &str, expr: &str) -> Result<u64, ScheduleError> {
        let mut mask = 0;
        self.each_item(text, expr, |item| self.values(item).map(|values| mask |= values))?;
        Ok(mask)
    }

    fn each_item(
        &self,
        text: &str,
        expr: &str,
        mut add: impl FnMut(&str) -> Result<(), Fault>,
    ) -> Result<(), ScheduleError> {
        text.split(',').try_for_each(|item| add(item).map_err(|fault| self.explain(fault, item, expr)))
    }

    fn values(&self, item: &str) -> Result<u64, Fault> {
        let (range, step) = match split(item, b'/') {
            Some((range, step)) => (range, Some(number(step)?)),
            None => (item, None),
        };
        let (start, end) = if self.wildcards.contains(&range) {
            (self.min, self.max)
        } else if let Some((start, end)) = split(range, b'-') {
            (self.value(start)?, self.value(end)?)
        } else {
            let start = self.value(range)?;
            (start, if step.is_some() { self.max } else { start })
        };
        let step = step.unwrap_or(1);
        if !(1..=self.size).contains(&step) {
            return Err(Fault::Step);
        }
        let end = if end < start { end + self.size } else { end };
        let wrap = |value: u32| if value >= self.min + self.size { value - self.size } else { value };
        Ok((start..end + 1).step_by(step as usize).fold(0, |mask, value| mask | 1 << wrap(value)))
    }

    fn value(&self, text: &str) -> Result<u32, Fault> {
        let value = number(text).or_else(|fault| {
            let is_named =
                |name: &&str| text.eq_ignore_ascii_case(&name[..3]) || text.eq_ignore_ascii_case(name);
            self.names.iter().position(is_named).map(|index| self.min + index as u32).ok_or(fault)
        })?;
        if (self.min..=self.max).contains(&value) { Ok(value) } else { Err(Fault::Range) }
    }

    fn explain(&self, fault: Fault, item: &str, expr: &str) -> ScheduleError {
        let Self { name, size, rule, .. } = self;
        let expr = Quoted(expr);
        match fault {
            Fault::Syntax => ScheduleError::new(
                format!("{name} {} in {expr} is not a value, a range (1-5) or a step (*/2)", Quoted(item)),
                format!("{rule} {FIELD_ORDER}"),
            ),
            Fault::Range => ScheduleError::new(
                format!("{name} {} in {expr} is out of range", item.escape_debug()),
                format!("{rule} {FIELD_ORDER}"),
            ),
            Fault::Step => ScheduleError::new(
                format!("the step of {name} {item} in {expr} is out of range"),
                format!(
                    "A step counts within its field, from 1 to {size}. For a fixed rate, write an interval such as @every 90m."
                ),
            ),
        }
    }
}

/// Reads the last three fields of the expression `expr`.
pub(super) fn parse_calendar(
    day: &str,
    month: &str,
    weekday: &str,
    expr: &str,
) -> Result<Calendar, ScheduleError> {
    let either = !day.starts_with(['*', '?']) && !weekday.starts_with(['*', '?']);
    let mut calendar = Calendar { either, ..Calendar::default() };
    DAY.each_item(day, expr, |item| add_day(&mut calendar, item))?;
    calendar.months = MONTH.parse(month, expr)? as u16;
    WEEKDAY.each_item(weekday, expr, |item| add_weekday(&mut calendar, item))?;
    Ok(calendar)
}

fn add_day(calendar: &mut Calendar, item: &str) -> Result<(), Fault> {
    match item.strip_suffix(['W', 'w']) {
        Some("L" | "l") => calendar.nearest_workdays |= 1 << LAST,
        Some(day) => calendar.nearest_workdays |= 1 << DAY.value(day)?,
        None if matches!(item, "L" | "l" | "$") => calendar.days |= 1 << LAST,
        None => calendar.days |= DAY.values(item)? as u32,
    }
    Ok(())
}

fn add_weekday(calendar: &mut Calendar, item: &str) -> Result<(), Fault> {
    let (weekday, week) = if let Some(weekday) = item.strip_suffix(['L', 'l']) {
        (weekday, LAST)
    } else if let Some((weekday, week)) = split(item, b'#') {
        (weekday, Some(number(week)?).filter(|week| (1..=5).contains(week)).ok_or(Fault::Range)?)
    } else {
        calendar.weekdays |= WEEKDAY.values(item)? as u8;
        return Ok(());
    };
    calendar.weekdays_by_week[week as usize] |= 1 << (WEEKDAY.value(weekday)? % 7);
    Ok(())
}

/// `split_once`, without the set-up that outweighs the search in an item of a few bytes.
fn split(item: &str, separator: u8) -> Option<(&str, &str)> {
    let at = item.bytes().position(|byte| byte == separator)?;
    Some((&item[..at], &item[at + 1..]))
}

/// Digits only, so no sign. Too many of them are out of every range.
fn number(text: &str) -> Result<u32, Fault> {
    if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(Fault::Syntax);
    }
    Ok(text.parse().unwrap_or(u32::MAX))
}
