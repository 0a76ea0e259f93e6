//! The two tokens, and the sign-in cookies that are derived from them.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use ring::hmac::{self, HMAC_SHA256, Key};

use crate::store::Error;

const SHORTEST_SAFE_TOKEN: usize = 16;

/// What a request's token allows. The guard puts it in the request's extensions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Everything.
    Full,
    /// Looking only.
    ReadOnly,
}

pub(super) struct Tokens {
    full: String,
    read_only: Option<String>,
}

impl Tokens {
    pub(super) fn new(full: Option<String>, read_only: Option<String>) -> Result<Self, Error> {
        let full = full.unwrap_or_else(|| BASE64.encode(rand::random::<[u8; 24]>()));
        let tokens = Self { full, read_only };
        if tokens.read_only.as_ref() == Some(&tokens.full) {
            return Err(Error::Refused(
                "the read-only token is the same as the full one. Give each a value of its own.".into(),
            ));
        }
        if !tokens.each().all(|(token, _)| token.bytes().all(|byte| byte.is_ascii_graphic() || byte == b' '))
        {
            return Err(Error::Refused(
                "a token has a character that no HTTP header can carry. Use printable ASCII.".into(),
            ));
        }
        Ok(tokens)
    }

    pub(super) fn warn_if_short(&self) {
        if self.each().any(|(token, _)| token.len() < SHORTEST_SAFE_TOKEN) {
            tracing::warn!("a token of under {SHORTEST_SAFE_TOKEN} characters can be guessed");
        }
    }

    pub(super) fn full(&self) -> &str {
        &self.full
    }

    fn each(&self) -> impl Iterator<Item = (&str, Access)> {
        let read_only = self.read_only.as_deref().map(|token| (token, Access::ReadOnly));
        std::iter::once((self.full.as_str(), Access::Full)).chain(read_only)
    }

    /// Compares signatures, which takes the same time however much of a guess is right.
    fn signer(&self, message: &str, signature: &[u8]) -> Option<Access> {
        let signed = |token| hmac::verify(&key(token), message.as_bytes(), signature).is_ok();
        self.each().find(|(token, _)| signed(token)).map(|(_, access)| access)
    }

    pub(super) fn check(&self, token: &str) -> Option<Access> {
        self.signer("token", hmac::sign(&key(token.trim()), b"token").as_ref())
    }

    /// A cookie's value, good until a Unix second. It does not reveal the token, holds on every node that
    /// has the same token, and ends when the token is replaced.
    pub(super) fn session(&self, access: Access, until: i64) -> String {
        let (token, _) = self.each().find(|&(_, has)| has == access).expect("access comes from a token");
        format!("{until}.{}", BASE64.encode(hmac::sign(&key(token), format!("session {until}").as_bytes())))
    }

    pub(super) fn check_session(&self, session: &str, now: i64) -> Option<Access> {
        let (until, signature) = session.split_once('.')?;
        let until = until.parse::<i64>().ok().filter(|&until| until > now)?;
        self.signer(&format!("session {until}"), &BASE64.decode(signature).ok()?)
    }
}

fn key(token: &str) -> Key {
    Key::new(HMAC_SHA256, token.as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_session_ends_at_its_time_or_with_its_token() {
        let tokens = |full: &str| Tokens::new(Some(full.into()), Some("reader".into())).unwrap();
        let session = tokens("one").session(Access::Full, 100);
        assert_eq!(tokens("one").check_session(&session, 99), Some(Access::Full));
        assert_eq!(tokens("one").check_session(&session, 100), None);
        assert_eq!(tokens("one").check_session(&session.replacen("100", "900", 1), 100), None);
        assert_eq!(tokens("two").check_session(&session, 99), None);
        assert_eq!(tokens("one").check(&session), None);
    }
}
