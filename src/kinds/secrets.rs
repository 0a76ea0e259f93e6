//! `$secret(NAME)`: finding references in text, and reading their values.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use tokio::io::AsyncReadExt;

const OPENING: &str = "$secret(";
const MAX_BYTES: usize = 64 * 1024;

/// Where a node's secrets come from. Each is read when a run needs it, so a rotated file needs no restart.
#[derive(Clone, Default)]
pub(crate) struct Secrets {
    /// From the embedding program, by name in upper case.
    pub given: HashMap<String, String>,
    pub folder: Option<PathBuf>,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Piece<'a> {
    Text(&'a str),
    /// A secret's name, as it was written.
    Secret(&'a str),
}

/// Splits text at its references. `chime.secret_names` finds the same ones.
pub(crate) fn pieces(text: &str) -> Result<Vec<Piece<'_>>, String> {
    let (mut pieces, mut done) = (Vec::new(), 0);
    for (start, _) in text.match_indices('$') {
        let Some((_, rest)) = text[start..]
            .split_at_checked(OPENING.len())
            .filter(|(word, _)| word.eq_ignore_ascii_case(OPENING))
        else {
            continue;
        };
        let Some((inside, _)) = rest.split_once(')').filter(|(inside, _)| is_name(inside.trim_matches(' ')))
        else {
            let shown: String = text[start..].chars().take(40).collect();
            return Err(format!(
                "\"{shown}\" is no reference to a secret. Write $secret(NAME), with letters, digits, _, - and . in the name."
            ));
        };
        pieces.extend([Piece::Text(&text[done..start]), Piece::Secret(inside.trim_matches(' '))]);
        done = start + OPENING.len() + inside.len() + 1;
    }
    pieces.push(Piece::Text(&text[done..]));
    pieces.retain(|piece| *piece != Piece::Text(""));
    Ok(pieces)
}

/// A name is also a file's name, so it can hold no path.
fn is_name(name: &str) -> bool {
    (1..=200).contains(&name.len())
        && !name.starts_with(['.', '-'])
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte))
}

impl Secrets {
    /// The value, without the line end that editors and `echo` add. This checks no grant and redacts nothing:
    /// a job's secrets go through `Run::expand`.
    pub(crate) async fn read(&self, name: &str) -> Result<String, String> {
        let variable = format!("PGCHIME_SECRET_{}", name.to_ascii_uppercase());
        let mut value = self.given.get(&name.to_ascii_uppercase()).cloned();
        // Compose files pass an absent variable as an empty one.
        value = value.or_else(|| std::env::var(&variable).ok().filter(|value| !value.is_empty()));
        if let (None, Some(folder)) = (&value, self.folder.as_ref().filter(|_| is_name(name))) {
            value = read_file(folder, name).await.map_err(|error| {
                format!("the secret \"{name}\" cannot be read from {}: {error}", folder.display())
            })?;
        }
        let value =
            value.as_deref().unwrap_or("").trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
        match value.len() {
            0 => Err(format!(
                "the secret \"{name}\" is not set on this node. Set {variable}, or put a file of that name in --secrets-dir."
            )),
            1..=MAX_BYTES => Ok(value.to_owned()),
            _ => Err(format!("the secret \"{name}\" is larger than the limit of 64 KiB")),
        }
    }
}

async fn read_file(folder: &Path, name: &str) -> std::io::Result<Option<String>> {
    for spelling in [name.to_ascii_uppercase(), name.to_ascii_lowercase(), name.to_owned()] {
        match tokio::fs::File::open(folder.join(spelling)).await {
            Ok(file) => {
                let mut value = String::new();
                file.take(2 * MAX_BYTES as u64).read_to_string(&mut value).await?;
                return Ok(Some(value));
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::Piece::{Secret, Text};
    use super::*;

    #[test]
    fn references_are_found_in_any_case_and_spacing() {
        assert_eq!(
            pieces("é$ $secret(A)$SECRET( db-pass.1 ) $secret $€€€").unwrap(),
            [Text("é$ "), Secret("A"), Secret("db-pass.1"), Text(" $secret $€€€")]
        );
    }

    #[test]
    fn a_reference_holds_a_name_and_no_path() {
        for text in
            ["$secret()", "$secret(A", "$secret(../a)", "$secret(a/b)", "$secret(..)", "$secret($secret(A))"]
        {
            assert!(pieces(text).unwrap_err().contains("Write $secret(NAME)"), "{text}");
        }
    }
}
