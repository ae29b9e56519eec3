//! The `slingrail` program. Each command is a module with its `Arguments` and a `run` function.

mod failure;
mod install;
mod nixl;
mod output;
mod topo;

use std::env;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::output::Output;

const AFTER_HELP: &str = "\
Examples:
  slingrail install    Let NIXL find the plugin
  slingrail topo       Show which NIC each GPU will use

Exit codes:
  0  Success
  1  The work or a check failed
  2  A bad argument, setting or input file
  3  Something that the command needs is not installed";

/// Sets up and examines slingrail, one-sided RDMA for GPU and host memory over libfabric.
#[derive(Parser)]
#[command(name = "slingrail", version, after_help = AFTER_HELP)]
struct Cli {
    /// Print one JSON document instead of text
    #[arg(long, global = true, display_order = 100)]
    json: bool,

    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Topo(topo::Arguments),
    Install(install::Arguments),
}

fn main() -> ExitCode {
    if env::var_os("HWLOC_HIDE_ERRORS").is_none() {
        // hwloc has no other switch for its banners about firmware faults that we work around.
        // SAFETY: No other thread exists yet.
        unsafe { env::set_var("HWLOC_HIDE_ERRORS", "2") };
    }
    let cli = Cli::parse();
    let output = Output::new(cli.json);
    let outcome = match &cli.command {
        Command::Topo(arguments) => topo::run(arguments, &output),
        Command::Install(arguments) => install::run(arguments, &output),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            output.fail(&failure);
            failure.exit_code()
        }
    }
}
