//! The `pgchime` binary.

fn main() -> std::process::ExitCode {
    pgchime::cli::main()
}
