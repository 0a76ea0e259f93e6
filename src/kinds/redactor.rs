//! Takes secrets out of a stream of bytes, wherever its chunks happen to end.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use memchr::memmem;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const MARK: &[u8] = b"[redacted]";
/// Everything but what RFC 3986 calls unreserved.
pub(super) const URL_COMPONENT: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// As it stands between the quotes of a JSON string.
pub(super) fn json_escaped(text: &str) -> String {
    let json = serde_json::Value::from(text).to_string();
    json[1..json.len() - 1].to_owned()
}

#[derive(Clone, Default)]
pub(super) struct Redactor {
    forms: Vec<Vec<u8>>,
    /// The stream's last bytes, which may turn out to begin a secret.
    held: Vec<u8>,
    /// How many of those the last mark stands for already.
    covered: usize,
}

impl Redactor {
    /// Hides a value as it is, and in the encodings in which programs commonly echo one.
    pub(super) fn hide(&mut self, value: &str) {
        let value = value.trim();
        let json = json_escaped(value);
        let in_url = utf8_percent_encode(value, URL_COMPONENT).to_string();
        let forms = [
            value.to_owned(),
            value.to_lowercase(),
            json.replace('/', "\\/"),
            json,
            in_url.replace("%2F", "/"),
            in_url,
            url::form_urlencoded::byte_serialize(value.as_bytes()).collect(),
            STANDARD_NO_PAD.encode(value),
            STANDARD_NO_PAD.encode(format!("{value}\n")),
        ];
        // A key of many lines is often printed with other line ends, or indented.
        let lines = value.lines().map(str::trim).filter(|line| line.len() >= 16).map(str::to_owned);
        for form in forms.into_iter().chain(lines).map(String::into_bytes) {
            if !value.is_empty() && !self.forms.contains(&form) {
                self.forms.push(form);
            }
        }
    }

    /// One with the same secrets, for another stream.
    pub(super) fn fresh(&self) -> Self {
        Self { forms: self.forms.clone(), ..Self::default() }
    }

    pub(super) fn write(&mut self, bytes: &[u8], mut sink: impl FnMut(&[u8])) {
        let Some(longest) = self.forms.iter().map(Vec::len).max() else {
            return sink(bytes);
        };
        self.held.extend(bytes);
        self.release(self.held.len().saturating_sub(longest - 1), None, sink);
    }

    /// Releases what is held. A stream that was `cut` may end in a secret's first half, which goes too.
    pub(super) fn finish(&mut self, cut: bool, sink: impl FnMut(&[u8])) {
        let begins_secret =
            |&start: &usize| self.forms.iter().any(|form| form.starts_with(&self.held[start..]));
        let unfinished = if cut { (0..self.held.len()).find(begins_secret) } else { None };
        self.release(self.held.len(), unfinished, sink);
    }

    fn release(&mut self, count: usize, unfinished: Option<usize>, mut sink: impl FnMut(&[u8])) {
        let held = &self.held[..];
        let mut found: Vec<_> = unfinished.map(|start| (start, held.len())).into_iter().collect();
        for form in &self.forms {
            let starts = memmem::find_iter(held, form).take_while(|&start| start < count);
            found.extend(starts.map(|start| (start, start + form.len())));
        }
        found.sort_unstable();
        let mut done = self.covered;
        for (start, end) in found {
            if start >= done {
                sink(&held[done..start]);
                sink(MARK);
            }
            done = done.max(end);
        }
        sink(&held[done.min(count)..count]);
        self.covered = done.saturating_sub(count);
        self.held.drain(..count);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn redacted(secrets: &[&str], text: &str, chunk: usize, cut: bool) -> String {
        let (mut redactor, mut result) = (Redactor::default(), Vec::new());
        secrets.iter().for_each(|secret| redactor.hide(secret));
        text.as_bytes().chunks(chunk).for_each(|chunk| redactor.write(chunk, |bytes| result.extend(bytes)));
        redactor.finish(cut, |bytes| result.extend(bytes));
        String::from_utf8(result).unwrap()
    }

    #[test]
    fn secrets_are_hidden_wherever_chunks_end_and_when_they_overlap() {
        let text = "a hunter2 b hunter2-and-more c 2-and-more.hunter2";
        for chunk in 1..=text.len() {
            assert_eq!(
                redacted(&["hunter2", "2-and-more"], text, chunk, false),
                "a [redacted] b [redacted] c [redacted].[redacted]"
            );
        }
    }

    #[test]
    fn encoded_forms_are_hidden() {
        for form in ["a%20b%2F%22c", "a%20b/%22c", "a+b%2F%22c", r#"a b/\"c"#, r#"a b\/\"c"#, "YSBiLyJj"] {
            assert_eq!(redacted(&["a b/\"c"], &format!("<{form}>"), 3, false), "<[redacted]>");
        }
    }

    #[test]
    fn half_a_secret_is_hidden_only_where_the_stream_was_cut() {
        assert_eq!(redacted(&["hunter2"], "the hunt", 3, true), "the [redacted]");
        assert_eq!(redacted(&["hunter2"], "the hunt", 3, false), "the hunt");
    }
}
