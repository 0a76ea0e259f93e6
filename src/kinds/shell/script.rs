//! Turns each `$secret(NAME)` of a command line into a variable's expansion. The value itself never becomes
//! part of the line, so the shell cannot read it as code and `ps` does not show it there.

use crate::kinds::secrets::{Piece, pieces};

/// A variable's name, and that of the secret which it holds.
type Variable<'a> = (String, &'a str);

/// The script, and its new variables.
pub(super) fn with_variables(command: &str) -> Result<(String, Vec<Variable<'_>>), String> {
    let (mut script, mut secrets) = (String::new(), Vec::new());
    for piece in pieces(command)? {
        match piece {
            Piece::Text(text) => script += text,
            Piece::Secret(name) => {
                let variable = format!("CHIME_SECRET_{}", secrets.len() + 1);
                script += &match quoting_after(&script) {
                    Quoting::None => format!("\"${{{variable}}}\""),
                    Quoting::Double => format!("${{{variable}}}"),
                    Quoting::Single => format!("'\"${{{variable}}}\"'"),
                    Quoting::Literal => {
                        return Err(format!(
                            "$secret({name}) stands in a here-document with a quoted delimiter, where nothing \
                             expands. Remove the quotes, or use \"stdin\" in task_data."
                        ));
                    }
                };
                secrets.push((variable, name));
            }
        }
    }
    Ok((script, secrets))
}

#[derive(Clone, Copy, PartialEq)]
enum Quoting {
    None,
    Single,
    /// Or a here-document.
    Double,
    Literal,
}

/// The quoting in force at the end of `script`.
fn quoting_after(script: &str) -> Quoting {
    // The characters that will close what is open, innermost last.
    let mut open = Vec::new();
    let (mut rest, mut previous, mut delimiter) = (script, ' ', None);
    while let Some(character) = rest.chars().next() {
        rest = &rest[character.len_utf8()..];
        match (open.last().copied(), character) {
            (Some(closer), _) if closer == character => drop(open.pop()),
            (Some('\''), _) => {}
            (_, '\\') => rest = &rest[rest.ceil_char_boundary(1)..],
            (_, '`') => open.push('`'),
            (Some('"'), '(') if previous == '$' => open.push(')'),
            (Some('"'), _) => {}
            (_, '(') => open.push(')'),
            (_, '\'' | '"') => open.push(character),
            (_, '#') if previous.is_whitespace() || previous == ';' => {
                rest = &rest[rest.find('\n').unwrap_or(rest.len())..]
            }
            // Inside $(( )) this is a shift.
            (_, '<') if previous == '<' && !open.ends_with(&[')', ')']) => {
                let word =
                    rest.trim_start_matches(['-', ' ']).split([' ', '\n', ';', '|', '>', ')', '<']).next();
                delimiter = word.filter(|word| !word.is_empty());
            }
            (_, '\n') => {
                let Some(word) = delimiter.take() else {
                    previous = character;
                    continue;
                };
                let bare = word.trim_matches(['\'', '"', '\\']);
                let ends_document = |line: &str| line.trim_matches(['\t', '\n']) == bare;
                let Some(count) = rest.split_inclusive('\n').position(ends_document) else {
                    return if bare == word { Quoting::Double } else { Quoting::Literal };
                };
                rest = rest.splitn(count + 2, '\n').nth(count + 1).unwrap_or("");
            }
            _ => {}
        }
        previous = character;
    }
    match open.last() {
        Some('\'') => Quoting::Single,
        Some('"') => Quoting::Double,
        _ => Quoting::None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_arrives_as_one_value_under_any_quoting() {
        const VALUE: &str = "a  'b' \"c\" $(echo d) `echo e`; * \\";
        for command in [
            "printf '<%s>' $secret(A)",
            "printf %s \"<$secret(A)>\"",
            "printf %s '<$secret(A)>'",
            ": \"it's\" \\' '\"'; printf '<%s>' $secret(A)",
            "# it's\nprintf '<%s>' $secret(A) # $secret(B)",
            "printf %s \"$(printf %s '<$secret(A)>')\"",
            "printf %s \"$(printf '<%s>' $secret(A))\"",
            "cat <<END\n<$secret(A)>\nEND",
            ": <<-'END'\nit's\n\tEND\n: $((1 << 2))\nprintf %s '<$secret(A)>'",
        ] {
            let (script, secrets) = with_variables(command).unwrap();
            let variables = secrets.iter().map(|(variable, _)| (variable, VALUE));
            let output = std::process::Command::new("/bin/sh").args(["-c", &script]).envs(variables).output();
            let printed = String::from_utf8(output.unwrap().stdout).unwrap();
            assert_eq!(printed.trim_end(), format!("<{VALUE}>"), "{command}");
        }
    }

    #[test]
    fn a_secret_that_could_not_expand_is_refused() {
        assert!(with_variables("cat <<'END'\n$secret(A)\nEND").unwrap_err().contains("here-document"));
    }
}
