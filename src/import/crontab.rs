//! A crontab's lines as shell jobs.

use std::collections::BTreeMap;

use serde_json::{Map, json};

use super::{Entry, NewJob, Source, timezone_column, vixie};
use crate::schedule::Zone;

/// No command has one of these names, or none that cron would start.
const ACCOUNTS: [&str; 4] = ["root", "www-data", "nobody", "postgres"];
/// Words that say nothing about what a command does.
const WRAPPERS: &str = "cd test env exec nice ionice flock timeout chronic sudo sleep source export command \
                        sh bash python python3 php perl ruby node then else do";
/// These start a part of a command line that only prepares, or checks.
const PREPARATIONS: [&str; 10] = ["cd", "test", "[", "[[", ".", "source", "command", "if", "for", "while"];

pub(crate) struct Options {
    /// For the jobs' description.
    pub file_name: String,
    /// Whether a user stands before each command. `None` goes by the content.
    pub system: Option<bool>,
    /// Until a `CRON_TZ` line.
    pub zone: Zone,
    pub run_on: Option<String>,
    /// A user's home, or with `None` that of the crontab's owner. Cron starts commands there.
    pub home_of: fn(Option<&str>) -> Option<String>,
}

pub(crate) struct Crontab {
    pub entries: Vec<Entry>,
    /// About the whole file, or about lines that are no jobs.
    pub notes: Vec<String>,
}

/// What the lines so far have set for those below.
struct Scope<'a> {
    options: &'a Options,
    system: bool,
    zone: Result<Zone, String>,
    variables: BTreeMap<&'a str, &'a str>,
}

pub(crate) fn parse(text: &str, options: &Options) -> Crontab {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let lines = || {
        let numbered = (1..).zip(text.split(['\n', '\r']).map(str::trim));
        numbered.filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
    };
    let names_account =
        |line| assignment(line).is_none() && ACCOUNTS.contains(&word(schedule_and_rest(line).1).0);
    let system = options.system.unwrap_or_else(|| lines().any(|(_, line)| names_account(line)));
    let mut scope = Scope { options, system, zone: Ok(options.zone), variables: BTreeMap::new() };
    let mut crontab = Crontab { entries: Vec::new(), notes: Vec::new() };
    if system && options.system.is_none() {
        crontab.notes.push(
            "read as a system crontab, with a user before each command; --no-system reads it otherwise"
                .into(),
        );
    }
    for (number, line) in lines() {
        let mut notes = Vec::new();
        let job = if line.contains(['\0', '\u{fffd}']) {
            Err("it is not UTF-8 text. Convert the file, for example with iconv.".into())
        } else if let Some((name, _)) = assignment(line).filter(|_| hides_job(line)) {
            Err(format!(
                "cron takes all of it for the value of {name}, so its job never ran. Give the variable a line of its \
                 own, or quote its value."
            ))
        } else if let Some((name, value)) = assignment(line) {
            crontab.notes.extend(scope.set(name, value, number).map(|note| format!("line {number}: {note}")));
            continue;
        } else {
            scope.job(line, &mut notes)
        };
        crontab.entries.push(Entry { source: Source::Line(number), job, notes });
    }
    crontab
}

impl<'a> Scope<'a> {
    /// Returns a note about the variable.
    fn set(&mut self, name: &'a str, value: &'a str, line: usize) -> Option<String> {
        match name {
            "CRON_TZ" if value.is_empty() => self.zone = Ok(self.options.zone),
            "CRON_TZ" => {
                self.zone = Zone::parse(value).map_err(|error| format!("CRON_TZ on line {line}: {error}"))
            }
            "MAILTO" | "MAILFROM" | "RANDOM_DELAY" if value.is_empty() => {}
            "MAILTO" | "MAILFROM" => {
                return Some(format!(
                    "{name} is not carried over. Output is kept in chime.runs, and alerts can mail failures."
                ));
            }
            "RANDOM_DELAY" => {
                return Some(
                    "RANDOM_DELAY is not carried over. The jobs' jitter column does the same.".into(),
                );
            }
            _ => drop(self.variables.insert(name, value)),
        }
        if name == "TZ" {
            return Some("TZ reaches the commands but not their schedules, as in cron. CRON_TZ or --timezone sets those.".into());
        }
        let sounds_secret =
            ["PASS", "SECRET", "TOKEN", "KEY"].iter().any(|word| name.to_uppercase().contains(word));
        (sounds_secret && !value.contains("$secret(")).then(|| {
            format!("{name} would be stored in the jobs' rows. If it is a secret, change its value to $secret({name}) first.")
        })
    }

    fn job(&self, line: &str, notes: &mut Vec<String>) -> Result<NewJob, String> {
        if !line
            .strip_prefix('-')
            .unwrap_or(line)
            .starts_with(|c: char| c.is_ascii_digit() || "*@~".contains(c))
        {
            let start = &line[..line.floor_char_boundary(60)];
            return Err(format!(
                "\"{start}\" is neither a job nor NAME=value. A job is one line that starts with its schedule."
            ));
        }
        let (fields, rest) = schedule_and_rest(line);
        let cron_expr = vixie::translate(&fields, notes)?;
        let zone = self.zone.clone()?;
        let (first, after_first) = word(rest);
        if first.contains(|c: char| c.is_ascii_digit() || "*?".contains(c))
            && first.chars().all(|c| c.is_ascii_digit() || "*?/,-".contains(c))
        {
            return Err(format!(
                "\"{first}\" looks like a sixth field, which cron takes for the command. Remove one field."
            ));
        }
        let (user, rest) = if self.system { (Some(first), after_first) } else { (None, rest) };
        if let Some(user) = user.filter(|user| user.contains('/')) {
            return Err(format!(
                "\"{user}\" stands where a system crontab has the user. Add the user, or pass --no-system."
            ));
        }
        let (command, stdin) = split_at_percent(rest);
        check_command(&command, notes)?;
        let may_be_user = self.options.system.is_none() && !self.system && after_first.starts_with('/');
        if may_be_user && (self.options.home_of)(Some(first)).is_some() {
            notes.push(format!("\"{first}\" is taken for the command, but is also a user. For a system crontab, pass --system."));
        }

        let mut task_data = Map::new();
        if !self.variables.is_empty() {
            task_data.insert("env".into(), json!(self.variables));
        }
        let home =
            self.variables.get("HOME").map(|&home| home.into()).or_else(|| (self.options.home_of)(user));
        task_data.extend(home.map(|home| ("cwd".into(), json!(home))));
        if let Some(stdin) = stdin {
            notes.push(
                "as in cron, what follows the first % is standard input. A percent sign in a command is \\%."
                    .into(),
            );
            task_data.insert("stdin".into(), json!(stdin));
        }
        Ok(NewJob {
            name: name_for(&command),
            description: Some(format!("Imported from the crontab {}", self.options.file_name)),
            cron_expr: Some(cron_expr),
            timezone: timezone_column(&zone),
            enabled: true,
            kind: "shell".into(),
            command: match self.variables.get("SHELL") {
                None | Some(&("" | "/bin/sh" | "/usr/bin/sh")) => command,
                Some(shell) => format!("exec {} -c {}", quoted(shell), quoted(&command)),
            },
            task_data,
            // A node runs commands as itself, so another user's job must not reach just any node.
            run_on: self.options.run_on.as_deref().or(user).map(|label| label.trim().to_lowercase()),
            owner: None,
        })
    }
}

/// `NAME = value`, where quotes keep a value's outer spaces. As in cron, nothing is expanded.
fn assignment(line: &str) -> Option<(&str, &str)> {
    fn unquoted(text: &str) -> &str {
        let text = text.trim();
        ['"', '\''].iter().find_map(|&quote| text.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(text)
    }
    let (name, value) = line.split_once('=')?;
    let name = unquoted(name);
    let is_name = name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    is_name.then(|| (name, unquoted(value)))
}

/// `CRON_TZ=Asia/Tokyo 0 5 * * * run`, as some other schedulers take it.
fn hides_job(line: &str) -> bool {
    let (variable, after) = word(line);
    let (fields, command) = schedule_and_rest(after);
    let is_whole = variable.contains('=') && variable.matches(['"', '\'']).count() % 2 == 0;
    is_whole && !command.is_empty() && vixie::translate(&fields, &mut Vec::new()).is_ok()
}

fn check_command(command: &str, notes: &mut Vec<String>) -> Result<(), String> {
    if command.trim().is_empty() {
        return Err("it has no command".into());
    } else if command.starts_with('-') {
        return Err(format!("{} is an option of some crons, and no command. Remove it.", word(command).0));
    } else if (command.len() - command.trim_end_matches('\\').len()) % 2 == 1 {
        return Err("it ends in a backslash, but a crontab's lines do not continue. Join the lines.".into());
    }
    if command.contains(|c: char| c.is_whitespace() && !c.is_ascii()) {
        notes.push(
            "its command has a no-break or other special space, at which the shell does not split words"
                .into(),
        );
    }
    Ok(())
}

fn word(text: &str) -> (&str, &str) {
    let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    (word, rest.trim_start())
}

fn schedule_and_rest(line: &str) -> (Vec<&str>, &str) {
    // A leading hyphen only keeps a job out of cronie's log.
    let mut rest = line.strip_prefix('-').unwrap_or(line);
    let count = match word(rest).0 {
        name if name.eq_ignore_ascii_case("@every") => 2,
        name if name.starts_with('@') => 1,
        _ => 5,
    };
    let mut fields = Vec::new();
    while fields.len() < count && !rest.is_empty() {
        let (field, after) = word(rest);
        fields.push(field);
        rest = after;
    }
    (fields, rest)
}

/// The command, and its standard input: the first `%` ends the command, and later ones end lines.
fn split_at_percent(text: &str) -> (String, Option<String>) {
    let (mut parts, mut part, mut characters) = (Vec::new(), String::new(), text.chars());
    while let Some(character) = characters.next() {
        match character {
            '%' => parts.push(std::mem::take(&mut part)),
            '\\' => match characters.next() {
                Some('%') => part.push('%'),
                other => part.extend(['\\'].into_iter().chain(other)),
            },
            _ => part.push(character),
        }
    }
    parts.push(part);
    let input = parts[1..].join("\n");
    let input = (!input.is_empty()).then(|| format!("{}\n", input.strip_suffix('\n').unwrap_or(&input)));
    (parts.swap_remove(0), input)
}

fn quoted(text: &str) -> String {
    match text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c)) {
        true => text.to_owned(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}

/// The program that does the work, as far as that shows: `cd /srv && nice ./backup.sh -v` gives `backup`.
fn name_for(command: &str) -> String {
    let stem = |word: &str| {
        let file = word.trim_matches(['"', '\'', '(', ')', '{']).rsplit('/').next()?;
        let stem = file.split('.').next()?;
        let plain = stem.starts_with(char::is_alphabetic)
            && stem.chars().all(|c| c.is_alphanumeric() || "-_".contains(c));
        let is_setting = word.contains(['=', '>', '<']) || file.ends_with(".lock");
        (plain && !is_setting && !WRAPPERS.split(' ').any(|wrapper| wrapper == stem))
            .then(|| stem.to_lowercase())
    };
    let is_preparation = |part: &&str| PREPARATIONS.contains(&word(part).0);
    let parts = command.split(['&', '|', ';']).map(|part| part.trim_start_matches([' ', '\t', '(', '{']));
    parts
        .filter(|part| !is_preparation(part))
        .flat_map(str::split_whitespace)
        .find_map(stem)
        .unwrap_or_else(|| "crontab".into())
}
