use std::path::PathBuf;
use std::time::Duration;

use humantime::parse_duration;

use crate::scenarios::Scenario;

/// Measures pgchime beside the bare insert rate and its peers, on a PostgreSQL of its own.
#[derive(Clone, clap::Parser)]
#[command(bin_name = "cargo bench --bench scheduler --")]
pub(crate) struct Options {
    /// What to measure [default: the headlines, which are burst, handler, lateness and commit]
    scenarios: Vec<Scenario>,

    /// Measure everything but the long scenarios, which can be named as well
    #[arg(long)]
    all: bool,

    /// Multiplies the numbers of jobs and runs, such as 0.1 for a quick look
    #[arg(long, default_value_t = 1.0, value_parser = parse_scale)]
    pub scale: f64,

    /// How often to repeat the headline bursts. Others are repeated three times at most
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    pub rounds: u16,

    /// How long idle and the long scenarios last [default: 1m for idle, 10m for the soaks, otherwise 3m]
    #[arg(long, value_parser = parse_duration)]
    pub duration: Option<Duration>,

    /// Measure only pgchime and the bare rate
    #[arg(long)]
    pub no_peers: bool,

    /// Where to write the plot of lateness
    #[arg(long, value_name = "FILE", default_value = concat!(env!("CARGO_TARGET_TMPDIR"), "/lateness.svg"))]
    pub plot: PathBuf,

    /// The pgchime to measure. Handler jobs always run on the library that the benchmark was built with
    #[arg(long, env = "PGCHIME_BENCH_BINARY", value_name = "FILE", default_value = env!("CARGO_BIN_EXE_pgchime"))]
    pub binary: PathBuf,

    /// Where the peers are installed
    #[arg(long, env = "PGCHIME_BENCH_PEERS", value_name = "FOLDER", default_value = "target/peers")]
    pub peers: PathBuf,

    /// A flag for every `pgchime run`, such as --node-flag=--sql-connections=8
    #[arg(long = "node-flag", value_name = "FLAG", allow_hyphen_values = true)]
    pub node_flags: Vec<String>,

    /// A server setting, such as --setting commit_delay=100
    #[arg(long = "setting", value_name = "NAME=VALUE", value_parser = parse_setting)]
    pub settings: Vec<(String, String)>,

    /// Keep the server up at the end, to look inside
    #[arg(long)]
    pub hold: bool,

    /// Be the application with the handler, as the benchmark's own child
    #[arg(long, hide = true)]
    pub embedded: bool,

    /// Cargo passes this to every benchmark
    #[arg(long, hide = true)]
    bench: bool,
}

impl Options {
    pub(crate) fn chosen_scenarios(&self) -> Vec<Scenario> {
        let mut chosen = self.scenarios.clone();
        if self.all {
            chosen.extend(Scenario::all_but_the_long());
        } else if chosen.is_empty() {
            chosen.extend(Scenario::HEADLINES);
        }
        chosen.sort();
        chosen.dedup();
        chosen
    }

    pub(crate) fn scaled(&self, count: i64) -> i64 {
        (count as f64 * self.scale).ceil() as i64
    }
}

fn parse_scale(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|scale| (0.001..=10.0).contains(scale)).ok_or("give a number from 0.001 to 10")
}

fn parse_setting(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("write it as NAME=VALUE")
}
