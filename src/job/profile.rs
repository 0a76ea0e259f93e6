//! The little that a node keeps in memory about a job. Jobs that are alike share one profile.

use chrono::TimeDelta;
use serde::Deserialize;

use super::{Definition, JobKind, Time};
use crate::schedule::Recurrence;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Profile {
    recurrence: Option<Recurrence>,
    ends_at_micros: i64,
    jitter_micros: i64,
    needs: Option<Box<Needs>>,
    pub kind: JobKind,
    pub batchable: bool,
    /// A slot is one run that shares no limit with other jobs, so it can start without being queued first.
    pub starts_directly: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Needs {
    handler: Option<String>,
    label: Option<String>,
}

impl Profile {
    pub(crate) fn of(job: &Definition) -> Self {
        let needs = Needs { handler: job.handler.clone(), label: job.run_on.clone() };
        Self {
            recurrence: job.schedule.as_ref().ok().and_then(|schedule| schedule.recurrence()).cloned(),
            ends_at_micros: job.ends_at.map_or(i64::MAX, |end| end.timestamp_micros()),
            jitter_micros: job.policy.jitter.num_microseconds().unwrap_or(0),
            needs: (needs.handler.is_some() || needs.label.is_some()).then(|| Box::new(needs)),
            kind: job.kind,
            batchable: job.batchable,
            starts_directly: job.policy.shards == 1 && !job.policy.in_group,
        }
    }

    pub(crate) fn slot_after(&self, slot: Time) -> Option<Time> {
        let next = self.recurrence.as_ref()?.after_slot(slot)?;
        (next.timestamp_micros() < self.ends_at_micros).then_some(next)
    }

    /// The slot plus its jitter, which every node computes alike.
    pub(crate) fn due(&self, job_id: i64, slot: Time) -> Time {
        if self.jitter_micros <= 0 {
            return slot;
        }
        let next = self.recurrence.as_ref().and_then(|recurrence| recurrence.after_slot(slot));
        let gap = next.and_then(|next| (next - slot).num_microseconds());
        let limit = gap.map_or(self.jitter_micros, |gap| gap.min(self.jitter_micros));
        let delay = mix(job_id, slot.timestamp_micros()) % limit.unsigned_abs();
        slot.checked_add_signed(TimeDelta::microseconds(delay as i64)).unwrap_or(slot)
    }
}

/// What a node can run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
pub(crate) struct Abilities {
    /// The node's id.
    pub id: i64,
    pub kinds: Vec<String>,
    pub handlers: Vec<String>,
    pub labels: Vec<String>,
}

impl Abilities {
    /// Only divides the work: `chime.can_run` is what queued runs and `job_status` go by.
    pub(crate) fn cover(&self, profile: &Profile) -> bool {
        let has =
            |list: &[String], need: &Option<String>| need.as_ref().is_none_or(|need| list.contains(need));
        self.kinds.iter().any(|kind| kind == profile.kind.as_str())
            && profile
                .needs
                .as_ref()
                .is_none_or(|needs| has(&self.handlers, &needs.handler) && has(&self.labels, &needs.label))
    }

    /// Of the nodes that see each other, the one with the highest claim fires the job. When a node comes or
    /// goes, only its own share moves.
    pub(crate) fn claim_on(&self, job_id: i64, profile: &Profile) -> (bool, u64) {
        (self.cover(profile), mix(self.id, job_id))
    }
}

/// A hash that is the same in every build, unlike the standard library's (SplitMix64's constants).
fn mix(a: i64, b: i64) -> u64 {
    let scramble = |mut x: u64| {
        x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ (x >> 31)
    };
    scramble(scramble(a as u64).wrapping_add(b as u64))
}
