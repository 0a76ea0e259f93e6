//! pg_cron, which fires on the minute only. It must be preloaded, so it gets a second server, otherwise alike.

use std::time::Duration;

use anyhow::{Result, ensure};
use chrono::{DurationRound, TimeDelta, Utc};

use super::burst::{self, BurstTable, Rounds, Volley, collect_hits};
use crate::contender::{CROWD, HIT, idle_plan};
use crate::lab::clock::{Time, literal, sleep_until};
use crate::lab::{Db, Lab};
use crate::report::plot::Series;
use crate::report::{Sample, Table, count, number};

/// A tenth of the other bursts, which still takes it seconds.
const BURST: i64 = 1000;
const MINUTE: TimeDelta = TimeDelta::minutes(1);
const SETTINGS: [(&str, &str); 2] = [("shared_preload_libraries", "pg_cron"), ("cron.log_statement", "off")];

struct PgCron {
    name: String,
    db: Db,
    size: i64,
    lab: Lab,
}

impl PgCron {
    /// `None`, and a note under the table, if it cannot run.
    async fn start(main: &Lab, table: &mut Table) -> Result<Option<Self>> {
        if main.options.no_peers {
            table.note("pg_cron was left out by `--no-peers`.");
            return Ok(None);
        }
        let available = "SELECT EXISTS (SELECT FROM pg_available_extensions WHERE name = 'pg_cron')";
        if !main.admin.get::<bool>(available).await? {
            let major: i32 =
                main.admin.get("SELECT current_setting('server_version_num')::int / 10000").await?;
            table.note(format!(
                "**Not installed: pg_cron.** Install it with `apt install postgresql-{major}-cron`."
            ));
            return Ok(None);
        }
        let mut options = main.options.clone();
        options.settings.extend(SETTINGS.map(|(name, value)| (name.into(), value.into())));
        let mut lab = Lab::start(options).await?;
        let db = lab.database().await?;

        // It logs in anew for each run and has no password to give.
        let rules = lab.server.data_dir().join("pg_hba.conf");
        let trust = format!("host {} {} 127.0.0.1/32 trust\n", db.name, Db::ROLE);
        std::fs::write(&rules, trust + &std::fs::read_to_string(&rules)?)?;
        lab.admin.run("CREATE EXTENSION pg_cron; SELECT pg_reload_conf()").await?;
        let version: String =
            lab.admin.get("SELECT extversion FROM pg_extension WHERE extname = 'pg_cron'").await?;
        Ok(Some(Self { name: format!("pg_cron {version}"), db, size: main.options.scaled(BURST), lab }))
    }

    /// Adds a job for each `n` and `schedule` of the query.
    async fn add(&self, jobs: &str) -> Result<()> {
        let (port, database, role) = (self.lab.server.port(), &self.db.name, Db::ROLE);
        let insert = format!(
            "INSERT INTO cron.job (schedule, command, nodename, nodeport, database, username)
             SELECT schedule, {HIT}, '127.0.0.1', {port}, '{database}', '{role}' FROM ({jobs}) jobs"
        );
        self.lab.admin.run(&insert).await
    }

    async fn add_daily(&self, plan: &str) -> Result<()> {
        self.add(&format!(
            "SELECT n, to_char(at AT TIME ZONE 'UTC', 'FMMI FMHH24 * * *') AS schedule FROM ({plan}) p"
        ))
        .await
    }
}

impl Volley for PgCron {
    fn db(&self) -> &Db {
        &self.db
    }

    fn size(&self) -> i64 {
        self.size
    }

    fn pids(&self) -> Vec<i32> {
        Vec::new()
    }

    async fn arm(&mut self, slot: Time) -> Result<()> {
        self.add_daily(&format!("SELECT n, {} AS at FROM generate_series(1, {}) n", literal(slot), self.size))
            .await
    }

    async fn is_over(&mut self) -> Result<bool> {
        self.db.get(&format!("SELECT count(*) >= {} FROM hits", self.size)).await
    }

    async fn collect(&mut self, slot: Time) -> Result<Sample> {
        collect_hits(&self.db, slot, self.size).await
    }
}

/// Far enough off for it to have read its table.
fn coming_minute() -> Result<Time> {
    Ok((Utc::now() + Duration::from_secs(3)).duration_round_up(MINUTE)?)
}

pub(super) async fn burst(lab: &mut Lab) -> Result<()> {
    let mut bursts = BurstTable::new("A burst beside pg_cron", lab.bare().await?);
    let ours = burst::cron_jobs(lab, lab.options.scaled(BURST)).await?;
    bursts.add("pgchime, cron", &ours);
    if let Some(mut peer) = PgCron::start(lab, &mut bursts.table).await? {
        let slot = coming_minute()?;
        peer.arm(slot).await?;
        let theirs = Rounds::once(peer.lab.meter(&peer.db)?, &mut peer, slot).await?;
        bursts.add(&peer.name, &theirs);
        bursts.table.note(format!("pgchime's rate over pg_cron's: {}.", number(ours.rate() / theirs.rate())));
    }
    bursts.table.print();
    Ok(())
}

pub(super) async fn lateness(lab: &mut Lab) -> Result<()> {
    let crowd = lab.options.scaled(CROWD);
    let title = format!("pg_cron's lateness in ms, beside {} jobs", count(crowd));
    let mut table = Table::new(title, &["System", "Slots", "Median", "Worst"]);
    if let Some(peer) = PgCron::start(lab, &mut table).await? {
        let minutes = (lab.options.duration.map_or(3, |duration| duration.as_secs() / 60) as i32).max(1);
        peer.add_daily(&idle_plan(crowd)).await?;
        let first = coming_minute()?;
        let slot = format!("{} + n * interval '1 minute'", literal(first));
        peer.add_daily(&format!("SELECT n, {slot} AS at FROM generate_series(0, {minutes} - 1) n")).await?;
        sleep_until(first + MINUTE * (minutes - 1) + Duration::from_secs(2)).await;
        peer.db.until(&format!("SELECT count(DISTINCT n) = {minutes} FROM hits")).await?;

        let millis: Vec<f64> =
            peer.db.column(&format!("SELECT 1000 * date_part('epoch', at - ({slot})) FROM hits")).await?;
        ensure!(millis.len() == minutes as usize, "{minutes} slots had {} effects", millis.len());
        let millis = Sample::from_iter(millis);
        table.row(&peer.name, [minutes.to_string(), number(millis.median()), number(millis.max())]);
        lab.lateness.push(Series { name: format!("{} ({minutes} slots)", peer.name), ours: false, millis });
    }
    table.print();
    Ok(())
}
