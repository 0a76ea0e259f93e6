//! Work that is due and waits for room, in one lane for each kind of room. No I/O.

use std::collections::VecDeque;

use crate::job::JobKind;
use crate::registry::Handle;
use crate::store::Offer;

/// Where a start's candidates come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Source {
    /// Slots that a review has just found free to start.
    Reviewed,
    /// Slots that this node goes first for.
    Own,
    /// Pending runs.
    Offered,
    /// Slots that a peer should have started by now.
    Neglected,
}

pub(super) struct Lane {
    pub kind: JobKind,
    /// SQL jobs that may share a session. They draw on the same sessions as the other SQL lane.
    pub batched: bool,
    pub reviewed: VecDeque<Handle>,
    pub own: VecDeque<Handle>,
    pub offered: VecDeque<Offer>,
    pub neglected: VecDeque<Handle>,
    offers_turn: bool,
    /// How many runs each session gets, for as long as this burst lasts.
    pub batch_size: usize,
    /// Candidates taken since the last look for a stall, or `None` if the lane was empty at some point.
    pub taken: Option<usize>,
}

impl Lane {
    pub(super) fn all() -> Vec<Self> {
        let lane = |kind, batched| {
            let (reviewed, own, offered, neglected) = <_>::default();
            Self {
                kind,
                batched,
                reviewed,
                own,
                offered,
                neglected,
                offers_turn: false,
                batch_size: 1,
                taken: None,
            }
        };
        JobKind::ALL.into_iter().map(|kind| lane(kind, false)).chain([lane(JobKind::Sql, true)]).collect()
    }

    pub(super) fn len(&self) -> usize {
        self.slots() + self.offered.len()
    }

    pub(super) fn slots(&self) -> usize {
        self.reviewed.len() + self.own.len() + self.neglected.len()
    }

    /// The source to start from next, with its length. Slots and pending runs take turns.
    pub(super) fn next_source(&self) -> Option<(Source, usize)> {
        let offered = (Source::Offered, self.offered.len());
        let order = [
            (Source::Offered, if self.offers_turn { offered.1 } else { 0 }),
            (Source::Reviewed, self.reviewed.len()),
            (Source::Own, self.own.len()),
            offered,
            (Source::Neglected, self.neglected.len()),
        ];
        order.into_iter().find(|&(_, length)| length > 0)
    }

    pub(super) fn take_offers(&mut self, count: usize) -> Vec<Offer> {
        self.note_taken(count, false);
        self.offered.drain(..count.min(self.offered.len())).collect()
    }

    pub(super) fn take_slots(&mut self, source: Source, count: usize) -> Vec<Handle> {
        self.note_taken(count, true);
        match source {
            Source::Reviewed => self.reviewed.drain(..count.min(self.reviewed.len())).collect(),
            Source::Own => self.own.drain(..count.min(self.own.len())).collect(),
            // From the far end, in case the peer is only busy and works from the near one.
            _ => self.neglected.drain(self.neglected.len().saturating_sub(count)..).collect(),
        }
    }

    fn note_taken(&mut self, count: usize, offers_next: bool) {
        self.offers_turn = offers_next;
        self.taken = self.taken.map(|taken| taken + count);
    }

    pub(super) fn drain_slots(&mut self) -> impl Iterator<Item = Handle> {
        self.reviewed.drain(..).chain(self.own.drain(..)).chain(self.neglected.drain(..))
    }
}
