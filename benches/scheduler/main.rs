//! The benchmark: starts a PostgreSQL of its own, drives `pgchime` and its peers from outside, checks that
//! nothing was lost or doubled, and prints Markdown. docs/performance.md gives the method.

mod contender;
mod embedded;
mod lab;
mod options;
mod report;
mod scenarios;

use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;
use tokio::io::AsyncReadExt;

use crate::contender::CROWD;
use crate::lab::Lab;
use crate::options::Options;
use crate::report::{count, plot};

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    if options.embedded {
        return embedded::serve().await;
    }
    let scenarios = options.chosen_scenarios();
    let mut lab = Lab::start(options).await?;
    lab.print_conditions().await?;

    let mut failures = Vec::new();
    for scenario in scenarios {
        let began = Instant::now();
        if let Err(error) = scenario.run(&mut lab).await {
            println!("\n**`{scenario}` failed:** {error:#}");
            failures.push(scenario.to_string());
        }
        eprintln!("{scenario} took {:.0?}", began.elapsed());
    }
    lab.targets.print();
    if !lab.lateness.is_empty() {
        let title = format!("Lateness beside {} jobs", count(lab.options.scaled(CROWD)));
        plot::write(&lab.options.plot, &title, &lab.lateness)?;
        println!("\nThe plot of lateness is in `{}`.", lab.options.plot.display());
    }

    if lab.options.hold {
        eprintln!("The server is at {}. Press Enter to stop it.", lab.server.url("postgres"));
        tokio::io::stdin().read_u8().await?;
    }
    ensure!(failures.is_empty(), "these scenarios failed: {}", failures.join(", "));
    Ok(())
}
