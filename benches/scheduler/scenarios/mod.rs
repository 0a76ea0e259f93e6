//! What can be measured. Each scenario prints a table and adds to the verdicts.

mod burst;
mod commit;
mod history;
mod lateness;
mod many_jobs;
mod pg_cron;
mod soak;
mod takeover;
mod ticks;

use std::fmt;

use anyhow::Result;
use clap::ValueEnum;

use crate::lab::Lab;

/// They run in this order, because some add to the database that they share.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub(crate) enum Scenario {
    /// 10,000 cron SQL jobs due at once, beside the bare rate and the peers
    Burst,
    /// 10,000 handler jobs that do nothing, in an application that embeds the library
    Handler,
    /// From a slot to its effect, alone and beside 100,000 jobs, with the peers
    Lateness,
    /// From the commit of a new job to its effect, likewise
    Commit,
    /// Bursts of 1, 100, 10,000 and 100,000
    Sizes,
    /// Bursts of one-shots, of differing texts and zones, and with slow and failing jobs mixed in
    Variety,
    /// Bursts of HTTP and shell jobs
    Kinds,
    /// A burst on one node and on three
    Nodes,
    /// A burst, lateness and the bare rate with a millisecond added to each round trip
    Delay,
    /// One of two nodes is killed, frozen or stopped
    Takeover,
    /// Memory and processor time with 100,000 jobs and none due
    Idle,
    /// One statement that edits 100,000 jobs
    BulkEdit,
    /// Start-up time and memory with 100,000 and 1,000,000 jobs
    Million,
    /// With 100,000 jobs and 10 million runs: queries, commands, API calls, 50 open dashboards and a burst
    History,
    /// A burst of 1,000 beside pg_cron, which has to wait for a whole minute
    PgCron,
    /// Long: pg_cron's lateness beside 100,000 jobs, at one slot a minute
    PgCronLateness,
    /// Long: 1,000 one-second jobs and then a burst, while another session holds a snapshot
    OldSnapshot,
    /// Long: 1,000 one-second jobs for ten minutes
    Soak,
    /// Long: the soak with 10,000 jobs
    HeavySoak,
}

impl Scenario {
    pub(crate) const HEADLINES: [Self; 4] = [Self::Burst, Self::Handler, Self::Lateness, Self::Commit];

    pub(crate) fn all_but_the_long() -> impl Iterator<Item = Self> {
        Self::value_variants().iter().copied().filter(|&scenario| scenario < Self::PgCronLateness)
    }

    pub(crate) async fn run(self, lab: &mut Lab) -> Result<()> {
        match self {
            Self::Burst => burst::headline(lab).await,
            Self::Handler => burst::handler(lab).await,
            Self::Lateness => lateness::run(lab).await,
            Self::Commit => commit::run(lab).await,
            Self::Sizes => burst::sizes(lab).await,
            Self::Variety => burst::variety(lab).await,
            Self::Kinds => burst::kinds(lab).await,
            Self::Nodes => burst::nodes(lab).await,
            Self::Delay => burst::delay(lab).await,
            Self::Takeover => takeover::run(lab).await,
            Self::Idle => many_jobs::idle(lab).await,
            Self::BulkEdit => many_jobs::bulk_edit(lab).await,
            Self::Million => many_jobs::million(lab).await,
            Self::History => history::run(lab).await,
            Self::PgCron => pg_cron::burst(lab).await,
            Self::PgCronLateness => pg_cron::lateness(lab).await,
            Self::OldSnapshot => soak::old_snapshot(lab).await,
            Self::Soak => soak::soak(lab, false).await,
            Self::HeavySoak => soak::soak(lab, true).await,
        }
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}
