//! The `pgchime` binary.

fn main() {}
