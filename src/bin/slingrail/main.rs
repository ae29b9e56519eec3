//! The `slingrail` program. Each command is a module with its options and a `run` function.

mod bench;
mod doctor;
mod failure;
mod import_nixl;
mod info;
mod install;
mod log;
mod metrics;
mod nixl;
mod output;
mod pair;
mod selftest;
mod system;
mod table;
mod top;
mod topo;
mod tune;
mod validate;

use std::env;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::output::Output;

const AFTER_HELP: &str = "\
Examples:
  slingrail install    Let NIXL find the plugin
  slingrail doctor     Check this machine, and name the cure for each fault
  slingrail selftest   Move and verify bytes on every rail
  slingrail validate   Under a launcher: check every node and NIC of a job, in one report
  slingrail tune       Measure the best sizes for this network, and write a profile
  slingrail topo       Show which NIC each GPU will use
  slingrail top        Watch the engines that run on this host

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
    command: Action,
}

#[derive(Subcommand)]
enum Action {
    Install(install::InstallOptions),
    Doctor(doctor::DoctorOptions),
    Selftest(selftest::SelftestOptions),
    Validate(validate::ValidateOptions),
    #[command(hide = true)]
    ValidateProbe(validate::ProbeOptions),
    Bench(bench::BenchOptions),
    Tune(tune::TuneOptions),
    Info(info::InfoOptions),
    Topo(topo::TopoOptions),
    Top(top::TopOptions),
    Metrics(metrics::MetricsOptions),
}

fn main() -> ExitCode {
    if env::var_os("HWLOC_HIDE_ERRORS").is_none() {
        // hwloc has no other switch for its banners about firmware faults that we work around.
        // SAFETY: No other thread exists yet.
        unsafe { env::set_var("HWLOC_HIDE_ERRORS", "2") };
    }
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(help) if !help.use_stderr() => help.exit(),
        Err(error) => return output::fail_usage(&error),
    };
    let output = Output::new(cli.json);
    log::start();
    let outcome = match &cli.command {
        Action::Install(arguments) => install::run(arguments, &output),
        Action::Doctor(_) => doctor::run(&output),
        Action::Selftest(arguments) => selftest::run(arguments, &output),
        Action::Validate(arguments) => validate::run(arguments, &output),
        Action::ValidateProbe(arguments) => validate::probe(arguments, &output),
        Action::Bench(arguments) => bench::run(arguments, &output),
        Action::Tune(arguments) => tune::run(arguments, &output),
        Action::Info(arguments) => info::run(arguments, &output),
        Action::Topo(arguments) => topo::run(arguments, &output),
        Action::Top(arguments) => top::run(arguments, &output),
        Action::Metrics(arguments) => metrics::run(arguments, &output),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            output.fail(&failure);
            failure.exit_code()
        }
    }
}
