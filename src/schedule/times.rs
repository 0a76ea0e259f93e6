//! The times of day at which a cron expression fires.

pub(super) const DAY: i64 = 86_400;

/// Every combination of some hours, minutes and seconds, each held as a bit mask that is never empty.
///
/// The times are numbered in order from 0, so that searching and counting are both arithmetic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Times {
    pub(super) hours: u64,
    pub(super) minutes: u64,
    pub(super) seconds: u64,
}

impl Times {
    pub(super) fn per_day(&self) -> u32 {
        self.hours.count_ones() * self.minutes.count_ones() * self.seconds.count_ones()
    }

    /// How many of the times are earlier than a second of the day, from 0 to [`DAY`].
    pub(super) fn count_before(&self, second_of_day: i64) -> u32 {
        let (hour, minute, second) = (second_of_day / 3600, second_of_day / 60 % 60, second_of_day % 60);
        let mut count = 0;
        let mut on_a_match = true;
        for (mask, value) in [(self.hours, hour), (self.minutes, minute), (self.seconds, second)] {
            let earlier = if on_a_match { (mask & ((1 << value) - 1)).count_ones() } else { 0 };
            count = count * mask.count_ones() + earlier;
            on_a_match &= has(mask, value as u32);
        }
        count
    }

    /// The second of the day of time number `index`, which is below [`Self::per_day`].
    pub(super) fn nth(&self, index: u32) -> i64 {
        let (minutes, seconds) = (self.minutes.count_ones(), self.seconds.count_ones());
        let pick =
            |mask: u64, n: u32| i64::from((0..n).fold(mask, |rest, _| rest & (rest - 1)).trailing_zeros());
        pick(self.hours, index / seconds / minutes) * 3600
            + pick(self.minutes, index / seconds % minutes) * 60
            + pick(self.seconds, index % seconds)
    }
}

pub(super) fn has(mask: impl Into<u64>, value: u32) -> bool {
    mask.into() >> value & 1 == 1
}

/// The members of a bit mask, in order.
pub(super) fn members(mask: impl Into<u64>) -> impl Iterator<Item = u32> {
    let mut rest = mask.into();
    std::iter::from_fn(move || {
        let lowest = (rest != 0).then(|| rest.trailing_zeros())?;
        rest &= rest - 1;
        Some(lowest)
    })
}
