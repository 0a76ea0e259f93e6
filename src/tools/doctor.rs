//! Checks an installation for what makes jobs late, lost or surprising.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use chrono::{TimeDelta, Utc};
use serde::Serialize;
use tokio::time::{Instant, sleep};

use crate::schedule::{Zone, zone_data_version};
use crate::store::checkup::Installation;
use crate::store::{Answer, LiveNode, Store};
use crate::sync::{self, Hint};

const MOST_SKEW: TimeDelta = TimeDelta::seconds(5);
/// Longer than a node without notifications takes to find an edit.
const TIME_TO_APPLY: Duration = Duration::from_secs(6);
const SLOW_SHARE: f64 = 0.8;
const MOST_PRUNING_BACKLOG: TimeDelta = TimeDelta::minutes(30);

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Finding {
    pub check: &'static str,
    pub level: Level,
    pub finding: String,
    pub fix: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Level {
    Ok,
    /// Worth knowing, and possibly meant.
    Warning,
    Problem,
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

struct Check(&'static str);

impl Check {
    fn ok(&self, finding: impl Into<String>) -> Finding {
        Finding { check: self.0, level: Level::Ok, finding: finding.into(), fix: None }
    }

    fn warning(&self, finding: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding { level: Level::Warning, fix: Some(fix.into()), ..self.ok(finding) }
    }

    fn problem(&self, finding: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding { level: Level::Problem, ..self.warning(finding, fix) }
    }
}

/// One finding for each check. It changes nothing.
pub(crate) async fn examine(store: &Store) -> Answer<Vec<Finding>> {
    let asked_at = Utc::now();
    let installation = store.installation().await?;
    // The server read its clock at some moment between these two.
    let skew_here = installation.now.clamp(asked_at, Utc::now().max(asked_at)) - installation.now;
    if installation.is_standby {
        let finding = "this server is a standby, on which nothing fires";
        return Ok(vec![Check("server").problem(finding, "Connect to the primary, or promote this server.")]);
    }
    let (live, pooler) = (store.live_nodes().await?, pooler(store).await?);
    let (triggers, notifications, version, zones, jobs, durations, history) = tokio::try_join!(
        triggers(store),
        async { Ok(notifications(store, &installation, &live).await) },
        version(store),
        zone_data(store, &installation),
        jobs(store, &installation),
        durations(store),
        history(store, &live),
    )?;
    let (nodes, clocks) = (nodes(&installation, &live), clocks(skew_here, &live));
    Ok(vec![nodes, triggers, notifications, pooler, clocks, zones, version, jobs, durations, history])
}

fn nodes(installation: &Installation, live: &[LiveNode]) -> Finding {
    let check = Check("nodes");
    let versions: BTreeSet<_> = live.iter().map(|node| &node.version).collect();
    if live.iter().all(|node| node.manual_only || node.draining) {
        let flag = installation.environment.as_ref().map(|name| format!(" --environment {name}"));
        let finding =
            if live.is_empty() { "no node is alive" } else { "every node is stopping, or is --manual-only" };
        check.problem(finding, format!("Start one with `pgchime run{}`.", flag.unwrap_or_default()))
    } else if versions.len() > 1 {
        check.warning(format!("nodes run different versions: {}", some_of(versions)), "Finish the upgrade.")
    } else {
        check.ok(format!("{} alive", live.len()))
    }
}

async fn triggers(store: &Store) -> Answer<Finding> {
    let (check, broken) = (Check("triggers"), store.broken_triggers().await?);
    let missing: Vec<_> =
        broken.iter().filter(|trigger| !trigger.exists).map(|trigger| &trigger.name).collect();
    let enable: Vec<_> = broken
        .iter()
        .map(|trigger| {
            format!("ENABLE {}TRIGGER {}", if trigger.always { "ALWAYS " } else { "" }, trigger.name)
        })
        .collect();
    Ok(if !missing.is_empty() {
        let finding = format!("chime.cron_jobs lacks {}", some_of(missing));
        check.problem(finding, "Create them again, as `pgchime migrate --print` does.")
    } else if !broken.is_empty() {
        let names = some_of(broken.iter().map(|trigger| &trigger.name));
        let finding = format!("not enabled as installed, so edits may apply late or go unchecked: {names}");
        check.problem(finding, format!("ALTER TABLE chime.cron_jobs {};", enable.join(", ")))
    } else {
        check.ok("all enabled")
    })
}

async fn notifications(store: &Store, installation: &Installation, live: &[LiveNode]) -> Finding {
    const DIRECT: &str = "Give nodes a direct connection, or a pooler in session mode. Until then, edits wait for \
                          the next --reconcile-interval.";
    let check = Check("notifications");
    let (tell, mut told) = tokio::sync::mpsc::unbounded_channel();
    let listen = sync::listen(store, Duration::from_secs(60), |hint| {
        if let Hint::Hearing(hearing) = hint {
            let _ = tell.send(hearing);
        }
    });
    let heard = tokio::select! {
        () = listen => false,
        () = sleep(Duration::from_secs(15)) => false,
        heard = told.recv() => heard == Some(true),
    };
    // A node that has only just started has not heard its first ping yet.
    let is_deaf =
        |node: &&LiveNode| !node.listening && installation.now - node.started_at > TimeDelta::seconds(5);
    let deaf: Vec<_> = live.iter().filter(is_deaf).map(|node| &node.name).collect();
    if installation.queue_usage > 0.1 {
        check.problem(
            format!(
                "the server's queue is {:.0}% full, and edits fail once it is",
                installation.queue_usage * 100.0
            ),
            "End the session that ran LISTEN and sits in a transaction. The server's log names it.",
        )
    } else if !deaf.is_empty() {
        check.problem(format!("they do not reach {}", some_of(deaf)), DIRECT)
    } else if !heard {
        check.problem("a NOTIFY did not arrive over this connection", DIRECT)
    } else {
        check.ok("a NOTIFY made the round trip")
    }
}

async fn pooler(store: &Store) -> Answer<Finding> {
    let check = Check("pooler");
    Ok(match store.shares_backends().await? {
        false => check.ok("no transaction pooler seen"),
        true => check.warning(
            "this connection goes through a transaction pooler",
            "Scheduling stays correct. Notifications, and SQL jobs that are no transaction, need a direct connection.",
        ),
    })
}

fn clocks(skew_here: TimeDelta, live: &[LiveNode]) -> Finding {
    let check = Check("clocks");
    let nodes = live.iter().filter_map(|node| Some((node.name.as_str(), node.clock_skew?.0)));
    let wrong: Vec<_> = nodes
        .chain([("this machine", skew_here)])
        .filter(|(_, skew)| skew.abs() > MOST_SKEW)
        .map(|(name, skew)| format!("{name} ({:+} s)", skew.num_seconds()))
        .collect();
    match wrong.is_empty() {
        true => check.ok(format!("within {} s of the database's", MOST_SKEW.num_seconds())),
        false => check.problem(
            format!("these differ from the database's clock: {}", some_of(wrong)),
            "Jobs fire by the database's clock, so make sure that it is the right one. Run NTP on every machine.",
        ),
    }
}

async fn zone_data(store: &Store, installation: &Installation) -> Answer<Finding> {
    let check = Check("zone data");
    let differing: BTreeSet<_> = (store.server_local_times().await?.into_iter())
        .filter(|(name, at, local)| Zone::parse(name).is_ok_and(|zone| zone.to_local(*at) != *local))
        .map(|(name, ..)| name)
        .collect();
    Ok(if installation.zone_data.len() > 1 {
        let finding =
            format!("nodes differ, so they may disagree about slots: {}", some_of(&installation.zone_data));
        check.problem(finding, "Run one pgchime version on every node.")
    } else if !differing.is_empty() {
        check.warning(
            format!("pgchime ({}) and the server disagree about {}", zone_data_version(), some_of(differing)),
            "Slots follow pgchime's data, and times in SQL the server's. Update whichever is older.",
        )
    } else {
        check.ok(installation.zone_data.first().map_or(zone_data_version(), String::as_str))
    })
}

async fn version(store: &Store) -> Answer<Finding> {
    let check = Check("global version");
    let (version, deadline) = (store.position().await?.version, Instant::now() + TIME_TO_APPLY);
    loop {
        let behind = store.nodes_behind(version).await?;
        if behind.is_empty() {
            return Ok(check.ok(format!("no node is behind {version}")));
        }
        if Instant::now() > deadline {
            let finding = format!("still behind {version} after {TIME_TO_APPLY:?}: {}", some_of(behind));
            return Ok(check.problem(finding, "Read their logs, and look for a lock on chime.cron_jobs."));
        }
        sleep(Duration::from_millis(50)).await;
    }
}

async fn jobs(store: &Store, installation: &Installation) -> Answer<Finding> {
    let check = Check("jobs");
    let (invalid, late) = store.stuck_jobs().await?;
    let lists = [
        ("invalid", invalid),
        ("over a minute late", late),
        ("due, but no live node can run", store.jobs_without_a_node().await?),
    ];
    let stuck: Vec<_> = lists
        .iter()
        .filter(|(_, names)| !names.is_empty())
        .map(|(what, names)| format!("{what}: {}", some_of(names)))
        .collect();
    Ok(if !stuck.is_empty() {
        check.problem(stuck.join("; "), "`pgchime why JOB` names the cause.")
    } else if let Some(role) = &installation.paused_by {
        check.warning(format!("all are paused, by \"{role}\""), "SELECT chime.resume_all();")
    } else {
        check.ok("none is invalid or late")
    })
}

async fn durations(store: &Store) -> Answer<Finding> {
    let (check, slow) = (Check("durations"), store.slow_jobs(SLOW_SHARE).await?);
    if slow.is_empty() {
        return Ok(check.ok("no job's runs near its period"));
    }
    let slow = slow.iter().map(|job| {
        format!(
            "{} takes {:.1} s every {:.1} s",
            job.name,
            job.duration.as_seconds_f64(),
            job.period.as_seconds_f64()
        )
    });
    Ok(check.problem(some_of(slow), "Make them quicker or rarer, or raise max_instances."))
}

async fn history(store: &Store, live: &[LiveNode]) -> Answer<Finding> {
    let (check, history) = (Check("history"), store.history_size().await?);
    let size = format!("about {} runs, {}", history.runs, history.size);
    Ok(match history.backlog.filter(|backlog| *backlog > MOST_PRUNING_BACKLOG && !live.is_empty()) {
        _ if !history.pruning => {
            check.warning(format!("{size}, and pruning is off"), "UPDATE chime.retention SET enabled = true;")
        }
        Some(backlog) => check.problem(
            format!("{size}, and pruning is {} minutes behind", backlog.num_minutes()),
            "Read the nodes' logs. Lower keep_runs in chime.retention if the disk cannot keep up.",
        ),
        None => check.ok(size),
    })
}

/// The first few, and how many more there are.
fn some_of(items: impl IntoIterator<Item = impl fmt::Display>) -> String {
    let mut items = items.into_iter();
    let first = items.by_ref().take(7).map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}
