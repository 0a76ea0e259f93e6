//! A run's output, capped as it is written.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

const CAP: usize = 64 * 1024;
/// Kept from each end. The rest of the cap is room for the line that says what was left out.
const HALF: usize = CAP / 2 - 64;

/// Keeps the beginning and the end, since the cause of a failure is as often in one as in the other.
#[derive(Clone, Default)]
pub(crate) struct Output(Arc<Mutex<Ends>>);

#[derive(Default)]
struct Ends {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    written: usize,
}

impl Output {
    pub(crate) fn write(&self, bytes: &[u8]) {
        let mut ends = self.0.lock().expect("no panic under this lock");
        ends.written += bytes.len();
        let (head, tail) = bytes.split_at(bytes.len().min(HALF - ends.head.len()));
        ends.head.extend(head);
        let tail = &tail[tail.len().saturating_sub(HALF)..];
        let excess = (ends.tail.len() + tail.len()).saturating_sub(HALF);
        ends.tail.drain(..excess);
        ends.tail.extend(tail);
    }

    pub(crate) fn line(&self, line: &str) {
        self.write(line.as_bytes());
        self.write(b"\n");
    }

    /// Text that PostgreSQL can store, within the cap. `None` if nothing was written.
    pub(crate) fn text(&self) -> Option<String> {
        let mut ends = self.0.lock().expect("no panic under this lock");
        let Ends { head, tail, written } = &mut *ends;
        let text = storable(&[head.as_slice(), tail.make_contiguous()].concat());
        if *written == head.len() + tail.len() && text.len() <= CAP {
            return Some(text.trim_end_matches('\n').to_owned()).filter(|text| !text.is_empty());
        }
        // Cut again, because replacing a bad byte takes three.
        let head = &text[..text.floor_char_boundary(HALF)];
        let tail = &text[text.ceil_char_boundary(text.len().saturating_sub(HALF))..];
        Some(format!("{head}\n[truncated: {written} bytes in all]\n{}", tail.trim_end_matches('\n')))
    }

    pub(crate) fn capped(text: &str) -> Option<String> {
        let output = Self::default();
        output.write(text.as_bytes());
        output.text()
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
