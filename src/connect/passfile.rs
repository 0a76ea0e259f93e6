//! libpq's password file, `~/.pgpass`.

use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// A host (under each name it goes by), port, database and user.
pub(super) struct Login<'a> {
    pub(super) hosts: &'a [&'a str],
    pub(super) port: u16,
    pub(super) database: &'a str,
    pub(super) user: &'a str,
}

/// The password on the first matching line, or why there is none.
pub(super) async fn find_password(path: &Path, login: &Login<'_>) -> Result<String, String> {
    let shown = path.display();
    let unreadable = |error: std::io::Error| match error.kind() {
        ErrorKind::NotFound => format!("{shown} does not exist"),
        _ => format!("{shown} cannot be read: {error}"),
    };
    let metadata = tokio::fs::metadata(path).await.map_err(unreadable)?;
    if !metadata.is_file() || metadata.permissions().mode() & 0o077 != 0 {
        return Err(format!("{shown} is ignored until it is a plain file with mode 0600"));
    }
    let text = tokio::fs::read_to_string(path).await.map_err(unreadable)?;
    text.lines()
        .filter(|line| !line.starts_with('#'))
        .find_map(|line| password_if_matching(line, login))
        .ok_or_else(|| format!("{shown} has no matching line"))
}

fn password_if_matching(line: &str, login: &Login<'_>) -> Option<String> {
    let mut rest = line;
    for wanted in [login.hosts, &[&login.port.to_string()], &[login.database], &[login.user]] {
        let is_wildcard = rest.starts_with("*:");
        let field = take_field(&mut rest);
        if !is_wildcard && !wanted.contains(&field.as_str()) {
            return None;
        }
    }
    Some(take_field(&mut rest)).filter(|password| !password.is_empty())
}

fn take_field(rest: &mut &str) -> String {
    let mut characters = rest.chars();
    let mut field = String::new();
    while let Some(character) = characters.next().filter(|&character| character != ':') {
        field.push(if character == '\\' { characters.next().unwrap_or('\\') } else { character });
    }
    *rest = characters.as_str();
    field
}
