//! What can be measured. Each scenario prints a table and adds to the verdicts.

mod burst;
mod commit;
mod lateness;

use std::fmt;

use anyhow::Result;
use clap::ValueEnum;

use crate::lab::Lab;

/// They run in this order, because some add to the database that they share.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub(crate) enum Scenario {
    /// 10,000 cron SQL jobs due at once, beside the bare rate and the peers
    Burst,
    /// From a slot to its effect, alone and beside 100,000 jobs, with the peers and the plot
    Lateness,
    /// From the commit of a new job to its effect, likewise
    Commit,
    /// Bursts of 1, 100, 10,000 and 100,000
    Sizes,
    /// Bursts of one-shots, of differing texts and zones, and with slow and failing jobs mixed in
    Variety,
    /// A burst on one node and on three
    Nodes,
    /// A burst, lateness and the bare rate with a millisecond added to each round trip
    Delay,
}

impl Scenario {
    pub(crate) const HEADLINES: [Self; 3] = [Self::Burst, Self::Lateness, Self::Commit];

    pub(crate) fn all_but_the_long() -> impl Iterator<Item = Self> {
        Self::value_variants().iter().copied()
    }

    pub(crate) async fn run(self, lab: &mut Lab) -> Result<()> {
        match self {
            Self::Burst => burst::headline(lab).await,
            Self::Lateness => lateness::run(lab).await,
            Self::Commit => commit::run(lab).await,
            Self::Sizes => burst::sizes(lab).await,
            Self::Variety => burst::variety(lab).await,
            Self::Nodes => burst::nodes(lab).await,
            Self::Delay => burst::delay(lab).await,
        }
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}
