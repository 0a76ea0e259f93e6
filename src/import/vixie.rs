//! Schedules as Vixie cron reads them, from which both pg_cron and today's crons descend. Where we would read
//! an expression otherwise, this keeps what really ran, or refuses.

use crate::schedule::{Columns, Schedule};

/// Each field's name, how many values it has, and the names of those from its lowest number.
const FIELDS: [(&str, u32, u32, &str); 5] = [
    ("minute", 60, 0, ""),
    ("hour", 24, 0, ""),
    ("day", 31, 1, ""),
    ("month", 12, 1, "jan feb mar apr may jun jul aug sep oct nov dec"),
    ("weekday", 7, 0, "sun mon tue wed thu fri sat"),
];

/// Takes five fields, or one macro.
pub(super) fn translate(fields: &[&str], notes: &mut Vec<String>) -> Result<String, String> {
    let expr = match fields {
        [name] if ["@reboot", "@restart"].contains(&name.to_lowercase().as_str()) => {
            return Err(format!(
                "{name} is no time, so it has no slots. Start that command from a service manager."
            ));
        }
        [name] if name.starts_with('@') => name.to_lowercase(),
        [name, _] if name.eq_ignore_ascii_case("@every") => fields.join(" ").to_lowercase(),
        [_, _, _, _, _] => {
            let fields = fields.iter().zip(FIELDS).map(|(text, field)| {
                let items = text.split(',').map(|item| translate_item(item, field, notes));
                Ok(items.collect::<Result<Vec<_>, String>>()?.join(","))
            });
            fields.collect::<Result<Vec<_>, String>>()?.join(" ")
        }
        _ => {
            let text = fields.join(" ");
            return Err(format!("\"{text}\" is no schedule. The fields are: minute hour day month weekday."));
        }
    };
    checked(expr)
}

pub(super) fn checked(expr: String) -> Result<String, String> {
    Schedule::new(Columns { cron_expr: Some(&expr), ..Columns::default() })
        .map_err(|error| error.to_string())?;
    Ok(expr)
}

fn translate_item(
    item: &str,
    (field, size, lowest, names): (&str, u32, u32, &str),
    notes: &mut Vec<String>,
) -> Result<String, String> {
    let (range, step) = item.split_once('/').unwrap_or((item, "1"));
    let value = |text: &str| {
        let named = || {
            (lowest..)
                .zip(names.split(' '))
                .find(|(_, name)| text.get(..3).is_some_and(|text| text.eq_ignore_ascii_case(name)))
        };
        text.parse::<u32>().ok().or_else(|| Some(named()?.0))
    };
    if let Some((Some(first), Some(last))) =
        range.split_once('-').map(|(first, last)| (value(first), value(last)))
        && first > last
    {
        return Err(format!(
            "the {field} range {range} runs backwards, which most crons never match and pgchime would wrap around. \
             Write it as a list of forward ranges. Sunday can be 7."
        ));
    }
    if step.parse::<u32>().is_ok_and(|step| step > size) {
        notes.push(format!("the step in {field} {item} is longer than the field, so only its first value ever ran; that is kept"));
        return Ok(format!("{range}/{size}"));
    }
    Ok(item.to_owned())
}
