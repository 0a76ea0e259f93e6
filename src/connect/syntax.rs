//! The two spellings of a connection string, a URL and `key=value` pairs, read into a list of pairs.
//!
//! No error here quotes the text: in a malformed string, any part may belong to the password.

use percent_encoding::percent_decode_str;

const MAX_BYTES: usize = 16 * 1024;
const FORMS: &str = "write postgresql://user:password@host:5432/database or host=… user=… dbname=…";

type Pairs = Vec<(String, String)>;

pub(super) fn read_pairs(text: &str) -> Result<Pairs, String> {
    if text.len() > MAX_BYTES {
        return Err(format!("it is {} bytes long, and the limit is {MAX_BYTES}", text.len()));
    }
    let text = unwrap_pasted(text);
    match text.split_once("://") {
        Some((scheme, rest)) if !scheme.contains('=') => {
            check_scheme(scheme)?;
            read_url(rest)
        }
        _ => read_keywords(text),
    }
}

/// Removes what comes along from a host's dashboard or an env file: spaces, quotes, a leading `psql`.
fn unwrap_pasted(text: &str) -> &str {
    let text = text.trim();
    let text =
        ["psql ", "DATABASE_URL="].iter().find_map(|lead| text.strip_prefix(lead)).unwrap_or(text).trim();
    ['"', '\''].iter().find_map(|&quote| text.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(text).trim()
}

fn check_scheme(scheme: &str) -> Result<(), String> {
    let scheme = scheme.to_ascii_lowercase();
    let without_driver = scheme.trim_start_matches("jdbc:").split('+').next();
    match without_driver {
        Some("postgres" | "postgresql" | "postgis") => Ok(()),
        _ => Err(format!("the URL does not start with postgresql://; {FORMS}")),
    }
}

fn read_url(rest: &str) -> Result<Pairs, String> {
    let (location, query) = split_query(rest);
    let (login, location) = location.rsplit_once('@').unwrap_or(("", location));
    if login.contains('/') {
        return Err("a / comes before the last @, so it is unclear where the host starts; \
                    write %2F for a / in the password, or %40 for an @ in the database name"
            .into());
    }
    if login.is_empty() && location.contains(':') && !location.contains('/') && query.contains('@') {
        return Err("a ? comes before the last @, so it is unclear where the host starts; \
                    write %3F for a ? in the password, or %40 for an @ in a parameter"
            .into());
    }
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (authority, database) = location.split_once('/').unwrap_or((location, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) = authority.split(',').map(split_port).unzip();
    let (hosts, ports) = (hosts.join(","), ports.join(","));

    let mut pairs = vec![
        ("user", user),
        ("password", password),
        ("host", &hosts),
        ("port", &ports),
        ("dbname", database),
    ];
    for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
        let pair = parameter.split_once('=');
        pairs.push(pair.ok_or("a parameter after ? has no =; write ?key=value&key=value, and %26 for an &")?);
    }
    pairs.into_iter().map(|(key, value)| Ok((decode(key.trim())?, decode(value)?))).collect()
}

/// A `?` starts the query unless an `@` follows before any `=`, which puts it in the password.
fn split_query(rest: &str) -> (&str, &str) {
    let starts_query = |at: &usize| rest[*at..].chars().find(|c| matches!(c, '@' | '=')) != Some('@');
    let start = rest.match_indices('?').map(|(at, _)| at).find(starts_query);
    start.map_or((rest, ""), |at| (&rest[..at], &rest[at + 1..]))
}

fn split_port(host: &str) -> (&str, &str) {
    match host.strip_prefix('[').and_then(|host| host.split_once(']')) {
        Some((address, port)) => (address, port.trim_start_matches(':')),
        None => host.split_once(':').unwrap_or((host, "")),
    }
}

fn decode(part: &str) -> Result<String, String> {
    let decoded = percent_decode_str(part).decode_utf8();
    Ok(decoded.map_err(|_| "a % escape is not UTF-8; write %25 for a % in the password")?.into_owned())
}

fn read_keywords(mut text: &str) -> Result<Pairs, String> {
    let mut pairs = Pairs::new();
    while !text.is_empty() {
        let (key, rest) = text
            .split_once('=')
            .map(|(key, rest)| (key.trim(), rest.trim_start()))
            .filter(|(key, _)| !key.is_empty() && key.chars().all(|c| c.is_alphanumeric() || c == '_'))
            .ok_or_else(|| {
                format!("it is neither a URL nor key=value pairs; {FORMS}, quoting 'a value with spaces'")
            })?;
        let (value, rest) = read_value(rest)?;
        if key != "password" && value.to_ascii_lowercase().contains("password=") {
            return Err(format!("the value of {key} runs into the password; separate pairs with spaces"));
        }
        pairs.push((key.to_owned(), value));
        text = rest.trim_start();
    }
    Ok(pairs)
}

fn read_value(text: &str) -> Result<(String, &str), String> {
    let quoted = text.starts_with('\'');
    let mut characters = text[usize::from(quoted)..].chars();
    let mut value = String::new();
    loop {
        match characters.next() {
            Some('\\') => value.extend(characters.next()),
            Some('\'') if quoted => break,
            Some(space) if !quoted && space.is_whitespace() => break,
            Some(character) => value.push(character),
            None if quoted => return Err("a quote is never closed; write \\' for a quote in a value".into()),
            None => break,
        }
    }
    Ok((value, characters.as_str()))
}
