//! `slingrail validate`: `doctor` on every node of a job, `selftest` and a short `bench` around a
//! ring, and one report.
//!
//! Every rank is an agent, which only starts processes. So a driver that crashes or hangs costs one
//! result, and not the report. Rank 0 also leads.

mod agent;
mod claims;
mod leader;
mod nics;
mod nodes;
mod plan;
mod probe;
mod process;
mod report;
mod text;
mod trial;

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use slingrail::Settings;

use self::nodes::Nodes;
pub use self::probe::{ProbeOptions, run as probe};
use crate::failure::Failure;
use crate::output::{self, Output};
use crate::pair::{self, Rank};

const AFTER_HELP: &str = "\
Start one rank on each node, with all of the node's GPUs. The ranks meet through a private file in
your home directory, and rank 0 prints. Without a launcher it checks this node alone.

Examples:
  srun --nodes=64 --ntasks-per-node=1 --gpus-per-node=8 slingrail validate --report report.txt
  flux run --nodes=64 --ntasks=64 --exclusive slingrail validate
  mpiexec -n 64 --ppn 1 --cpu-bind none --env PMI_SIZE=64 slingrail validate   # PALS

Exit codes:
  0  Nothing failed; the report says which claims were not checked
  1  A node, a NIC, a case or a claim failed, or a NIC is slow
  2  A bad argument or setting";

/// Check every node and NIC of a job, and say which claims about the hardware hold
#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct ValidateOptions {
    /// Also write the report, as plain text, into FILE
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,

    /// How long the whole run may take; what does not fit is reported as not run
    #[arg(long, value_name = "TIME", default_value = "280s", value_parser = pair::duration)]
    time_limit: Duration,

    /// How long to wait for the ranks to start; the run goes on without those that are late
    #[arg(long, value_name = "TIME", default_value = "1min", value_parser = pair::duration)]
    wait: Duration,
}

pub fn run(arguments: &ValidateOptions, output: &Output) -> Result<(), Failure> {
    let start = Instant::now();
    Settings::default().with_environment()?;
    if Rank::lacks_size() {
        return Err(Failure::BadInput(
            "the launcher does not say how many ranks it started; add `--env PMI_SIZE=N` to `mpiexec -n N`"
                .into(),
        ));
    }
    let (rank, wait) = (Rank::of_this_process(), arguments.wait.min(arguments.time_limit / 2));
    if let Some(rank) = rank.as_ref().filter(|it| it.rank > 0) {
        return agent::follow(rank, start + wait, arguments.time_limit);
    }
    let mut nodes = Nodes::meet(rank.as_ref(), start + wait, output)?;
    // A bad path is found before the work, and after the other ranks can be told to end.
    let cannot_write =
        |path, error| Failure::BadInput(format!("cannot write the report to {path:?}: {error}"));
    let create = |path| Ok((path, File::create(path).map_err(|it| cannot_write(path, it))?));
    let file: Result<_, Failure> = arguments.report.as_ref().map(create).transpose();
    let file = file?;
    let report = leader::lead(&mut nodes, start, arguments.time_limit, output);
    output.report(&report, |painter| text::describe(&report, painter))?;
    if let Some((path, mut file)) = file {
        let text = output::plain(|painter| text::describe(&report, painter));
        file.write_all(text.as_bytes()).map_err(|error| cannot_write(path, error))?;
    }
    if report.passed { Ok(()) } else { Err(Failure::Failed(report.summary)) }
}
