//! `pgchime completions`.

use clap::CommandFactory;

#[derive(clap::Args)]
#[command(after_help = "Example, for ~/.bashrc:\n  source <(pgchime completions bash)")]
pub(super) struct Args {
    shell: clap_complete::Shell,
}

pub(super) fn run(args: Args) -> anyhow::Result<()> {
    // Written to memory first, because the generator panics on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut super::Cli::command(), "pgchime", &mut script);
    super::print::text(&String::from_utf8(script)?)
}
