//! Job id → entry handle, the diff, and the timer queue. No I/O: time is an argument.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashSet};
use std::sync::Arc;

use hashbrown::HashTable;

use crate::job::{Profile, Time};

#[cfg(test)]
mod tests;

const NO_SLOT: i64 = i64::MIN;

/// Refers to an entry until the entry is next armed, popped, replaced or removed. Timers and queues hold
/// handles, so nothing has to be searched for when a job changes: its old handles just stop resolving.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Handle {
    index: u32,
    turn: u32,
}

/// Why an entry's timer was set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Alarm {
    /// Its slot is due.
    Slot,
    /// Another node should have moved its cursor by now.
    Check,
    /// Its policies need another look.
    Review,
}

#[derive(Debug)]
pub(crate) struct Entry {
    pub id: i64,
    pub fingerprint: i64,
    /// `None` while the entry is vacant.
    profile: Option<Arc<Profile>>,
    slot_micros: i64,
    turn: u32,
    alarm: Alarm,
    /// The job's last run was slow or failed, so it gets a session to itself.
    pub troublesome: bool,
    /// Read since the current scan began.
    scanned: bool,
}

impl Entry {
    pub(crate) fn profile(&self) -> &Profile {
        self.profile.as_deref().expect("no handle resolves to a vacant entry")
    }

    /// The next slot, as far as this node knows.
    pub(crate) fn slot(&self) -> Option<Time> {
        Time::from_timestamp_micros(self.slot_micros)
    }

    pub(crate) fn due(&self) -> Option<Time> {
        self.slot().map(|slot| self.profile().due(self.id, slot))
    }
}

/// What `Registry::put` found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Diff {
    Added,
    Changed,
    Unchanged,
}

#[derive(Default)]
pub(crate) struct Registry {
    entries: Vec<Entry>,
    vacancies: Vec<u32>,
    /// Holds only positions in `entries`, which takes a quarter of the memory of a map from ids.
    by_id: HashTable<u32>,
    profiles: HashSet<Arc<Profile>>,
    timers: BinaryHeap<Reverse<(i64, Handle)>>,
    checksum: i64,
}

fn hash(id: i64) -> u64 {
    (id as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(26)
}

impl Registry {
    pub(crate) fn len(&self) -> usize {
        self.by_id.len()
    }

    /// The exclusive or of all fingerprints, which the table's must equal.
    pub(crate) fn checksum(&self) -> i64 {
        self.checksum
    }

    pub(crate) fn handle(&self, id: i64) -> Option<Handle> {
        let &index = self.by_id.find(hash(id), |&index| self.entries[index as usize].id == id)?;
        Some(Handle { index, turn: self.entries[index as usize].turn })
    }

    pub(crate) fn get(&self, handle: Handle) -> Option<&Entry> {
        self.entries.get(handle.index as usize).filter(|entry| entry.turn == handle.turn)
    }

    pub(crate) fn find(&self, id: i64) -> Option<&Entry> {
        self.get(self.handle(id)?)
    }

    pub(crate) fn set_troublesome(&mut self, id: i64, troublesome: bool) {
        if let Some(handle) = self.handle(id) {
            self.entries[handle.index as usize].troublesome = troublesome;
        }
    }

    /// Diffs one row against the registry. An unchanged row keeps its handle and its timer; any other has
    /// no timer until it is armed.
    pub(crate) fn put(&mut self, id: i64, fingerprint: i64, profile: &Profile) -> (Handle, Diff) {
        let known = self.handle(id);
        if let Some(handle) = known {
            let entry = &mut self.entries[handle.index as usize];
            if entry.fingerprint == fingerprint && entry.profile() == profile {
                entry.scanned = true;
                return (handle, Diff::Unchanged);
            }
            self.remove(id);
        }
        let mut entry = Entry {
            id,
            fingerprint,
            profile: Some(self.share(profile)),
            slot_micros: NO_SLOT,
            turn: 0,
            alarm: Alarm::Slot,
            troublesome: false,
            scanned: true,
        };
        let index = self.vacancies.pop().unwrap_or(self.entries.len() as u32);
        match self.entries.get_mut(index as usize) {
            Some(vacant) => {
                entry.turn = vacant.turn;
                *vacant = entry;
            }
            None => self.entries.push(entry),
        }
        self.by_id.insert_unique(hash(id), index, |&index| hash(self.entries[index as usize].id));
        self.checksum ^= fingerprint;
        let handle = Handle { index, turn: self.entries[index as usize].turn };
        (handle, if known.is_some() { Diff::Changed } else { Diff::Added })
    }

    pub(crate) fn remove(&mut self, id: i64) -> bool {
        let Ok(found) = self.by_id.find_entry(hash(id), |&index| self.entries[index as usize].id == id)
        else {
            return false;
        };
        let (index, _) = found.remove();
        let entry = &mut self.entries[index as usize];
        entry.turn = entry.turn.wrapping_add(1);
        self.checksum ^= entry.fingerprint;
        self.vacancies.push(index);
        // The entry and the set are the last two holders.
        if let Some(profile) = entry.profile.take().filter(|profile| Arc::strong_count(profile) == 2) {
            self.profiles.remove(&profile);
        }
        true
    }

    fn share(&mut self, profile: &Profile) -> Arc<Profile> {
        if let Some(shared) = self.profiles.get(profile) {
            return Arc::clone(shared);
        }
        let shared = Arc::new(profile.clone());
        self.profiles.insert(Arc::clone(&shared));
        shared
    }

    /// Moves an entry to its next slot, without a timer, and returns its new handle.
    pub(crate) fn set_slot(&mut self, handle: Handle, slot: Option<Time>) -> Option<Handle> {
        let entry = self.entries.get_mut(handle.index as usize).filter(|entry| entry.turn == handle.turn)?;
        entry.slot_micros = slot.map_or(NO_SLOT, |slot| slot.timestamp_micros());
        entry.turn = entry.turn.wrapping_add(1);
        Some(Handle { turn: entry.turn, ..handle })
    }

    /// Moves an entry to its next slot, with a timer for when that is due.
    pub(crate) fn arm(&mut self, handle: Handle, slot: Option<Time>) {
        if let Some(handle) = self.set_slot(handle, slot)
            && let Some(due) = self.get(handle).and_then(Entry::due)
        {
            self.set_timer(handle, due, Alarm::Slot);
        }
    }

    /// For a handle that has no timer.
    pub(crate) fn set_timer(&mut self, handle: Handle, at: Time, alarm: Alarm) {
        if self.get(handle).is_none() {
            return;
        }
        self.entries[handle.index as usize].alarm = alarm;
        // Edits leave dead timers behind, which may not come due for a year.
        if self.timers.len() > self.len() * 3 / 2 + 1024 {
            let entries = &self.entries;
            self.timers.retain(|Reverse((_, handle))| entries[handle.index as usize].turn == handle.turn);
        }
        self.timers.push(Reverse((at.timestamp_micros(), handle)));
    }

    pub(crate) fn next_timer(&mut self) -> Option<Time> {
        while let Some(&Reverse((at, handle))) = self.timers.peek() {
            if self.get(handle).is_some() {
                return Time::from_timestamp_micros(at);
            }
            self.timers.pop();
        }
        None
    }

    /// The next timer, if it is for a slot that can start without a review.
    pub(crate) fn next_direct_slot(&mut self) -> Option<Time> {
        let at = self.next_timer()?;
        let entry = self.get(self.timers.peek()?.0.1)?;
        (entry.alarm == Alarm::Slot && entry.profile().starts_directly).then_some(at)
    }

    /// The earliest entry whose timer is due. It has no timer afterwards.
    pub(crate) fn pop_due(&mut self, now: Time) -> Option<(Handle, Alarm)> {
        self.next_timer().filter(|&at| at <= now)?;
        let Reverse((_, handle)) = self.timers.pop()?;
        Some((handle, self.entries[handle.index as usize].alarm))
    }

    /// Up to `limit` of the entries whose slots come due by `horizon`, in no particular order.
    pub(crate) fn due_soon(&self, horizon: Time, limit: usize) -> Vec<&Entry> {
        let (timers, horizon) = (self.timers.as_slice(), horizon.timestamp_micros());
        let (mut found, mut unvisited) = (Vec::new(), vec![0]);
        // A timer's children in the heap are no earlier than it is, so whole branches can be left out.
        while let Some(position) = unvisited.pop().filter(|_| found.len() < limit) {
            if let Some(&Reverse((_, handle))) =
                timers.get(position).filter(|Reverse((at, _))| *at <= horizon)
            {
                found.extend(self.get(handle).filter(|entry| entry.alarm == Alarm::Slot));
                unvisited.extend([2 * position + 1, 2 * position + 2]);
            }
        }
        found
    }

    /// Starts a pass over the whole table, after which `unscanned` names the entries that it did not meet.
    pub(crate) fn begin_scan(&mut self) {
        self.entries.iter_mut().for_each(|entry| entry.scanned = false);
    }

    pub(crate) fn unscanned(&self) -> Vec<i64> {
        self.entries
            .iter()
            .filter(|entry| entry.profile.is_some() && !entry.scanned)
            .map(|entry| entry.id)
            .collect()
    }
}
