//! A run's output, redacted and capped as it is written.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};

use super::redactor::Redactor;

const CAP: usize = 64 * 1024;
/// Kept from each end. The rest of the cap is room for the line that says what was left out.
const HALF: usize = CAP / 2 - 64;

/// Keeps the beginning and the end, since the cause of a failure is as often in one as in the other.
/// Secrets go before the cap applies, so that it cannot cut one in half.
#[derive(Clone, Default)]
pub(crate) struct Output(Arc<Mutex<Stream>>);

#[derive(Clone, Default)]
struct Stream {
    redactor: Redactor,
    ends: Ends,
}

#[derive(Clone, Default)]
struct Ends {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    written: usize,
}

impl Output {
    fn stream(&self) -> MutexGuard<'_, Stream> {
        self.0.lock().expect("no panic under this lock")
    }

    pub(crate) fn write(&self, bytes: &[u8]) {
        let Stream { redactor, ends } = &mut *self.stream();
        redactor.write(bytes, |bytes| ends.write(bytes));
    }

    pub(crate) fn line(&self, line: &str) {
        self.write(line.as_bytes());
        self.write(b"\n");
    }

    /// Says that what was being written broke off, perhaps in the middle of a secret.
    pub(super) fn cut(&self) {
        let Stream { redactor, ends } = &mut *self.stream();
        redactor.finish(true, |bytes| ends.write(bytes));
    }

    pub(super) fn hide(&self, secret: &str) {
        self.stream().redactor.hide(secret);
    }

    /// Other text, without the secrets that this output hides.
    pub(super) fn redact(&self, text: &str) -> String {
        let (mut redactor, mut clean) = (self.stream().redactor.fresh(), Vec::new());
        redactor.write(text.as_bytes(), |bytes| clean.extend(bytes));
        redactor.finish(false, |bytes| clean.extend(bytes));
        String::from_utf8_lossy(&clean).into_owned()
    }

    /// Text that PostgreSQL can store, within the cap. `None` if nothing was written.
    pub(crate) fn text(&self) -> Option<String> {
        let Stream { mut redactor, mut ends } = self.stream().clone();
        redactor.finish(false, |bytes| ends.write(bytes));
        ends.text()
    }

    pub(crate) fn capped(text: &str) -> Option<String> {
        let mut ends = Ends::default();
        ends.write(text.as_bytes());
        ends.text()
    }
}

impl Ends {
    fn write(&mut self, bytes: &[u8]) {
        self.written += bytes.len();
        let (head, tail) = bytes.split_at(bytes.len().min(HALF - self.head.len()));
        self.head.extend(head);
        let tail = &tail[tail.len().saturating_sub(HALF)..];
        let excess = (self.tail.len() + tail.len()).saturating_sub(HALF);
        self.tail.drain(..excess);
        self.tail.extend(tail);
    }

    fn text(self) -> Option<String> {
        let Self { head: mut kept, tail, written } = self;
        kept.extend(tail);
        let text = storable(&kept);
        if written == kept.len() && text.len() <= CAP {
            return Some(text.trim_end_matches('\n').to_owned()).filter(|text| !text.is_empty());
        }
        // Cut again, because replacing a bad byte takes three.
        let head = &text[..text.floor_char_boundary(HALF)];
        let tail = &text[text.ceil_char_boundary(text.len().saturating_sub(HALF))..];
        Some(format!("{head}\n[truncated: {written} bytes in all]\n{}", tail.trim_end_matches('\n')))
    }
}

fn storable(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).replace('\0', "\u{fffd}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_output_is_kept_whole() {
        let output = Output::default();
        assert_eq!(output.text(), None);
        output.line("één");
        output.write(b"a\0b");
        assert_eq!(output.text().unwrap(), "één\na\u{fffd}b");
    }

    #[test]
    fn the_cap_leaves_no_half_of_a_secret() {
        for before in HALF - 8..HALF {
            let output = Output::default();
            output.hide("QQQQZZZZ");
            for part in [
                "x".repeat(before),
                "QQQQZZZZ".into(),
                "x".repeat(CAP),
                "QQQQZZZZ".into(),
                "x".repeat(before),
            ] {
                output.write(part.as_bytes());
            }
            assert!(!output.text().unwrap().contains(['Q', 'Z']));
        }
    }

    #[test]
    fn a_flood_keeps_both_ends_within_the_cap() {
        for filler in [&b"x"[..], b"\xff", b"\0", "€".as_bytes()] {
            for repeats in [30_000, 70_000, 1_000_000] {
                let output = Output::default();
                output.write(b"first");
                filler.repeat(repeats).chunks(999).for_each(|chunk| output.write(chunk));
                output.write(b"last");
                let text = output.text().unwrap();
                assert!(text.len() <= CAP && text.starts_with("first") && !text.contains('\0'));
                assert!(text.ends_with("last"), "{filler:?} {repeats}");
            }
        }
    }
}
