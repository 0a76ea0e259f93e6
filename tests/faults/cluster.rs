//! A durable server and three node processes, each behind a proxy of its own, and the faults that befall them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal::{SIGCONT, SIGSTOP, SIGTERM};
use pgchime::connect::PrivateServer;
use rand::prelude::*;

use crate::support::proxy::Trap;
use crate::support::{Db, Mishap, NodeProcess, Proxy, Sql, eventually, pgchime};

const NODES: usize = 3;
/// Few sessions, so that bursts are batched.
const NODE_FLAGS: [&str; 4] =
    ["--lease=1500ms", "--sql-connections=4", "--shutdown-grace=1s", "--reconcile-interval=1s"];
const CONNECTIONS: [&str; 4] = ["pgchime", "pgchime heartbeat", "pgchime job", "pgchime listener"];
const STATEMENTS: [&str; 12] = [
    "chime.start_slots",
    "chime.start_runs",
    "chime.record_plans",
    "chime.run_batch",
    "chime.cut_batch",
    "chime.release_runs",
    "chime.finish_runs",
    "chime.settle_runs",
    "chime.heartbeat",
    "chime.sweep",
    "BEGIN",
    "COMMIT",
];

#[derive(Clone, Copy)]
enum Harm {
    Kill,
    Stop,
    Freeze,
    Cut,
    Stall,
    Silence(&'static str),
    Delay(Duration),
    LoseCommitReply,
    Statement(&'static str, Mishap),
    CrashServer,
}

pub(crate) struct Fault {
    harm: Harm,
    node: usize,
    /// For a harm that lasts: some end within the lease, and some outlast it.
    lasts: Duration,
}

impl Fault {
    /// Faults without end. Each fifty of them hold every harm, in fixed shares and random order.
    pub(crate) fn sequence(mut rng: StdRng) -> impl Iterator<Item = Self> {
        let round = move || {
            let mut tickets: Vec<u32> = (0..50).collect();
            tickets.shuffle(&mut rng);
            tickets.into_iter().map(|ticket| Self::draw(ticket, &mut rng)).collect::<Vec<_>>()
        };
        std::iter::repeat_with(round).flatten()
    }

    fn draw(ticket: u32, rng: &mut StdRng) -> Self {
        let statement = *STATEMENTS.choose(rng).unwrap();
        let harm = match ticket {
            0..5 => Harm::Kill,
            5..7 => Harm::Stop,
            7..12 => Harm::Freeze,
            12..18 => Harm::Cut,
            18..22 => Harm::Stall,
            22..25 => Harm::Silence(CONNECTIONS.choose(rng).unwrap()),
            25..28 => Harm::Delay(Duration::from_millis(rng.random_range(5..120))),
            28..34 => Harm::LoseCommitReply,
            34..41 => Harm::Statement(statement, Mishap::ReplyLost),
            41..45 => Harm::Statement(statement, Mishap::RequestLost),
            45..49 => Harm::Statement(statement, Mishap::Held),
            _ => Harm::CrashServer,
        };
        let millis = if rng.random_bool(0.35) { 1600..2600 } else { 50..800 };
        Self {
            harm,
            node: rng.random_range(0..NODES),
            lasts: Duration::from_millis(rng.random_range(millis)),
        }
    }

    pub(crate) fn name(&self) -> &'static str {
        match self.harm {
            Harm::Kill => "kill -9",
            Harm::Stop => "SIGTERM",
            Harm::Freeze => "SIGSTOP",
            Harm::Cut => "cut",
            Harm::Stall => "stall",
            Harm::Silence(_) => "silent socket",
            Harm::Delay(_) => "delay",
            Harm::LoseCommitReply => "lost reply to COMMIT",
            Harm::Statement(_, Mishap::ReplyLost) => "lost reply",
            Harm::Statement(_, Mishap::RequestLost) => "lost request",
            Harm::Statement(_, Mishap::Held) => "late request",
            Harm::CrashServer => "server crash",
        }
    }
}

struct Host {
    name: String,
    process: NodeProcess,
    proxy: Proxy,
    heals_at: Option<Instant>,
    /// Requests to hold, with for how long from when they are sent.
    holds: Vec<(Trap, Duration)>,
}

pub(crate) struct Cluster {
    hosts: Vec<Host>,
    /// Processes that were asked to stop, and have been replaced.
    leaving: Vec<NodeProcess>,
    traps: Vec<(&'static str, Trap)>,
    /// The logs of nodes that panicked, or ended unasked after they had been ready.
    failures: Vec<String>,
    db: Db,
    server: PrivateServer,
}

impl Cluster {
    pub(crate) async fn start() -> Self {
        let server =
            PrivateServer::builder().tcp(true).setting("max_connections", 300).start().await.unwrap();
        // Nodes log in thousands of times, and SCRAM in an unoptimised build would take up the machine.
        std::fs::write(server.data_dir().join("pg_hba.conf"), "host all all 127.0.0.1/32 password\n")
            .unwrap();
        server.restart().await.unwrap();
        let db = Db::empty_on(&server).await.migrate().await;
        let mut hosts = Vec::new();
        for number in 0..NODES {
            let (name, proxy) = (format!("node-{number}"), Proxy::to(&db.url).await);
            let process = spawn(&name, &proxy).ready().await;
            hosts.push(Host { name, process, proxy, heals_at: None, holds: Vec::new() });
        }
        Self { hosts, leaving: Vec::new(), traps: Vec::new(), failures: Vec::new(), db, server }
    }

    /// Past the proxies.
    pub(crate) fn url(&self) -> &str {
        &self.db.url
    }

    pub(crate) async fn inflict(&mut self, Fault { harm, node, lasts }: Fault) {
        let host = &mut self.hosts[node];
        match harm {
            Harm::Kill => {
                host.process.kill().await;
                self.failures.extend(panic_in(&host.respawn()));
            }
            Harm::Stop => {
                host.process.signal(SIGTERM);
                host.process.signal(SIGCONT);
                self.leaving.push(host.respawn());
            }
            Harm::Freeze => host.process.signal(SIGSTOP),
            Harm::Cut => host.proxy.cut(),
            Harm::Stall => host.proxy.stall(),
            Harm::Silence(application) => _ = host.proxy.silence(application),
            Harm::Delay(delay) => host.proxy.delay(delay),
            Harm::LoseCommitReply => {
                self.traps.push(("COMMIT", host.proxy.trap("COMMIT", Mishap::ReplyLost)))
            }
            Harm::Statement(text, mishap) => {
                let trap = host.proxy.trap(text, mishap);
                host.holds.extend((mishap == Mishap::Held).then(|| (trap.clone(), lasts)));
                self.traps.push((text, trap));
            }
            Harm::CrashServer => {
                self.server.crash().await.unwrap();
                self.server.restart().await.unwrap();
            }
        }
        if matches!(harm, Harm::Freeze | Harm::Stall | Harm::Silence(_) | Harm::Delay(_)) {
            host.heals_at.get_or_insert(Instant::now() + lasts);
        }
    }

    /// Lets time pass, healing the faults that are over and restarting nodes as a supervisor would.
    pub(crate) async fn tend_until(&mut self, time: Instant) {
        while Instant::now() < time {
            tokio::time::sleep(Duration::from_millis(20)).await;
            self.tend();
        }
    }

    fn tend(&mut self) {
        for host in &mut self.hosts {
            // A node whose first connection fails ends, by design.
            if host.process.has_ended() {
                let ended = host.respawn();
                self.failures
                    .extend(Some(ended.log()).filter(|log| log.contains("node ready")).or(panic_in(&ended)));
            }
            for (_, lasts) in host.holds.extract_if(.., |(trap, _)| trap.has_sprung()) {
                host.heals_at.get_or_insert(Instant::now() + lasts);
            }
            if host.heals_at.take_if(|time| *time <= Instant::now()).is_some() {
                host.proxy.resume();
                host.process.signal(SIGCONT);
            }
        }
        self.failures
            .extend(self.leaving.extract_if(.., NodeProcess::has_ended).filter_map(|node| panic_in(&node)));
    }

    /// Ends all faults, and waits until three nodes have applied every edit (G7).
    pub(crate) async fn recover(&mut self) {
        for host in &mut self.hosts {
            host.proxy.disarm();
            host.heals_at = Some(Instant::now());
        }
        let sql = self.db.session().await;
        let converged =
            "SELECT count(*) FROM chime.nodes WHERE applied_version = chime.global_version() AND listening";
        eventually("stopped nodes to end, and the others to converge", async || {
            self.tend();
            (self.leaving.is_empty() && sql.text(converged).await == NODES.to_string()).then_some(())
        })
        .await;
    }

    /// Holds a job's COMMIT, kills its node, and lets the COMMIT through once the node's runs are taken over.
    pub(crate) async fn deliver_a_commit_late(&mut self, sql: &Sql) {
        let host = &mut self.hosts[0];
        host.proxy.trap("chime.commit_run", Mishap::Held).sprung().await;
        host.process.kill().await;
        let name = &host.name;
        sql.until(&format!(
            "SELECT count(*) = 0 FROM chime.runs WHERE node = '{name}' AND status = 'running'"
        ))
        .await;
        let now = sql.text("SELECT clock_timestamp()").await;
        host.respawn();
        self.recover().await;
        let open = "SELECT count(*) = 0 FROM pg_stat_activity WHERE application_name = 'pgchime job'";
        sql.until(&format!("{open} AND xact_start < '{now}'")).await;
    }

    pub(crate) fn statements_hit(&self) -> BTreeMap<&str, usize> {
        let mut hits = BTreeMap::new();
        for (text, _) in self.traps.iter().filter(|(_, trap)| trap.has_sprung()) {
            *hits.entry(*text).or_default() += 1;
        }
        hits
    }

    pub(crate) fn assert_no_node_failed(&self) {
        let running = self.hosts.iter().filter_map(|host| panic_in(&host.process));
        assert_eq!(self.failures.iter().cloned().chain(running).collect::<String>(), "");
    }
}

impl Host {
    /// Returns the process that was replaced.
    fn respawn(&mut self) -> NodeProcess {
        std::mem::replace(&mut self.process, spawn(&self.name, &self.proxy))
    }
}

fn spawn(name: &str, proxy: &Proxy) -> NodeProcess {
    NodeProcess::spawn(
        pgchime().env("DATABASE_URL", &proxy.url).args(["run", "--node-name", name]).args(NODE_FLAGS),
    )
}

fn panic_in(node: &NodeProcess) -> Option<String> {
    node.log()
        .split_once("panicked")
        .map(|(_, rest)| format!("panicked{}", rest.chars().take(500).collect::<String>()))
}
