//! The peers' bursts.

use anyhow::Result;

use super::rounds::{Rounds, Volley, collect_hits};
use crate::contender::{Contender, System};
use crate::lab::clock::{Time, literal};
use crate::lab::{Db, Lab};
use crate::report::Sample;

struct Jobs {
    peer: Contender,
    size: i64,
}

impl Volley for Jobs {
    fn db(&self) -> &Db {
        &self.peer.db
    }

    fn size(&self) -> i64 {
        self.size
    }

    fn pids(&self) -> Vec<i32> {
        vec![self.peer.process.pid]
    }

    async fn arm(&mut self, slot: Time) -> Result<()> {
        let plan =
            format!("SELECT n, {} AS at, 1 AS times FROM generate_series(1, {}) n", literal(slot), self.size);
        self.peer.schedule(&plan).await?;
        self.db().run("VACUUM ANALYZE").await
    }

    async fn is_over(&mut self) -> Result<bool> {
        self.peer.process.check_alive()?;
        self.db().get(&format!("SELECT count(*) >= {} FROM hits", self.size)).await
    }

    async fn collect(&mut self, slot: Time) -> Result<Sample> {
        collect_hits(self.db(), slot, self.size).await
    }
}

pub(super) async fn measure(lab: &mut Lab, system: System, size: i64, rounds: u16) -> Result<Rounds> {
    let mut jobs = Jobs { peer: Contender::for_bursts(lab, system).await?, size };
    let measured = Rounds::measure(lab, &mut jobs, rounds).await?;
    jobs.peer.stop(lab).await?;
    Ok(measured)
}
