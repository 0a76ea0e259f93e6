//! Just enough of PostgreSQL's lexical rules to find keywords and the ends of statements.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Token<'a> {
    Word(&'a str),
    Open,
    Close,
    Semicolon,
    Dot,
    /// A string, a quoted name, a number or an operator.
    Other,
}

/// Yields each token with the offset at which it ends. Comments and spaces yield nothing.
pub(super) struct Lexer<'a> {
    text: &'a str,
    at: usize,
}

impl<'a> Lexer<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        Self { text, at: 0 }
    }

    fn rest(&self) -> &'a [u8] {
        &self.text.as_bytes()[self.at..]
    }

    fn skip_while(&mut self, keep: impl Fn(u8) -> bool) {
        self.at += self.rest().iter().take_while(|&&byte| keep(byte)).count();
    }

    fn skip_block_comment(&mut self) -> bool {
        let mut depth = 0_usize;
        loop {
            self.at += match self.rest() {
                [] => return false,
                [b'/', b'*', ..] => {
                    depth += 1;
                    2
                }
                [b'*', b'/', ..] => {
                    depth -= 1;
                    2
                }
                _ => 1,
            };
            if depth == 0 {
                return true;
            }
        }
    }

    fn skip_quoted(&mut self, quote: u8, backslash_escapes: bool) {
        self.at += 1;
        loop {
            self.at += match *self.rest() {
                [] => return,
                [b'\\', _, ..] if backslash_escapes => 2,
                [first, second, ..] if first == quote && second == quote => 2,
                [first, ..] if first == quote => break,
                _ => 1,
            };
        }
        self.at += 1;
    }

    fn skip_dollar(&mut self) {
        let start = self.at;
        self.at += 1;
        if self.rest().first().is_some_and(u8::is_ascii_digit) {
            return;
        }
        self.skip_while(|byte| starts_word(byte) || byte.is_ascii_digit());
        if self.rest().first() == Some(&b'$') {
            let (tag, body) = self.text[start..].split_at(self.at + 1 - start);
            self.at = body.find(tag).map_or(self.text.len(), |end| start + end + 2 * tag.len());
        }
    }
}

fn starts_word(byte: u8) -> bool {
    byte.is_ascii_alphabetic() || byte == b'_' || !byte.is_ascii()
}

impl<'a> Iterator for Lexer<'a> {
    type Item = (Token<'a>, usize);

    fn next(&mut self) -> Option<Self::Item> {
        let token = loop {
            match *self.rest() {
                [] => return None,
                [byte, ..] if byte.is_ascii_whitespace() => self.at += 1,
                [b'-', b'-', ..] => self.skip_while(|byte| !matches!(byte, b'\n' | b'\r')),
                [b'/', b'*', ..] => {
                    // An unclosed comment must reach the server, which refuses it.
                    if !self.skip_block_comment() {
                        break Token::Other;
                    }
                }
                [b'e' | b'E', b'\'', ..] => {
                    self.at += 1;
                    self.skip_quoted(b'\'', true);
                    break Token::Other;
                }
                [quote @ (b'\'' | b'"'), ..] => {
                    self.skip_quoted(quote, false);
                    break Token::Other;
                }
                [b'$', ..] => {
                    self.skip_dollar();
                    break Token::Other;
                }
                [byte, ..] if starts_word(byte) => {
                    let start = self.at;
                    self.skip_while(|byte| starts_word(byte) || byte.is_ascii_digit() || byte == b'$');
                    break Token::Word(&self.text[start..self.at]);
                }
                [byte, ..] => {
                    self.at += 1;
                    break match byte {
                        b'(' => Token::Open,
                        b')' => Token::Close,
                        b';' => Token::Semicolon,
                        b'.' => Token::Dot,
                        _ => Token::Other,
                    };
                }
            }
        };
        Some((token, self.at))
    }
}
