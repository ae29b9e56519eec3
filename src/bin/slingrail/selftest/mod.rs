//! `slingrail selftest`: moves and verifies bytes for each kind of memory, on every rail.

mod report;
mod rewrite;

use std::fs;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, SystemTime};

use clap::ValueEnum;

use self::report::Skipped;
pub use self::report::{Case, Outcome, SelftestReport, facts};
use crate::failure::Failure;
use crate::output::{self, Output};
use crate::pair::{self, Direction, Layout, Machine, MemoryKind, Pair, Placement, Rails};

const AFTER_HELP: &str = "\
Examples:
  slingrail selftest
  srun --nodes=2 --ntasks=2 slingrail selftest --report selftest.txt
  slingrail selftest --listen          # on node1
  slingrail selftest --connect node1   # on node2

Exit codes:
  0  Every case passed; memory that a side lacks is skipped
  1  A case failed, Slingshot NICs are idle and tcp was not asked for, or the two processes did not meet
  2  A bad argument or setting
  3  libfabric, or memory that --memory asks for, is missing";

const MIB: usize = 1 << 20;
const BUFFER_BYTES: usize = 8 * MIB;
/// How long NICs that have carried nothing get to connect, before each further try.
const CONNECTING_PAUSES: [Duration; 2] = [Duration::from_millis(50), Duration::from_millis(700)];

/// Each layout takes a different path through the engine, and nothing is aligned. The first crosses
/// the edges of VMM chunks, the second is small enough for a provider to copy, and the third may be
/// packed.
const LAYOUTS: [Layout; 3] = [
    layout(1, 5 * MIB + 11, 4099, 777, 0),
    layout(1, 13, 5 * MIB + 9001, 5 * MIB + 7003, 0),
    layout(2048, 257, 6 * MIB - 70_001, 6 * MIB - 90_003, 601),
];

const fn layout(count: usize, len: usize, source: usize, target: usize, stride: usize) -> Layout {
    Layout {
        count,
        len,
        source: Placement { start: source, stride },
        target: Placement { start: target, stride },
    }
}

/// Move and verify bytes for host, GPU and VMM memory, on every rail
#[derive(clap::Args)]
#[command(after_help = format!("{}\n\n{AFTER_HELP}", pair::HELP))]
pub struct SelftestOptions {
    /// Test only these kinds of memory, and fail if one is missing [default: all that both sides have]
    #[arg(long, value_name = "KINDS", value_delimiter = ',')]
    memory: Vec<MemoryKind>,

    /// Also write the report, as plain text, into FILE
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,

    #[command(flatten)]
    pair: pair::Options,
}

pub fn run(arguments: &SelftestOptions, output: &Output) -> Result<(), Failure> {
    let print = |report: &SelftestReport| {
        output.report(report, |painter| report.describe(painter))?;
        let Some(path) = &arguments.report else { return Ok(()) };
        fs::write(path, output::plain(|painter| report.describe(painter))).map_err(|error| {
            Failure::Failed(format!("cannot write the report to {path:?}: {error}"))
        })
    };
    pair::run("selftest", &arguments.pair, output, |pair| lead(pair, arguments, output), print)
}

fn lead(
    pair: &mut Pair,
    arguments: &SelftestOptions,
    output: &Output,
) -> Result<SelftestReport, Failure> {
    let (mut kinds, mut skipped) = (Vec::new(), Vec::new());
    for &memory in MemoryKind::value_variants() {
        let is_asked = arguments.memory.contains(&memory);
        match pair.machines.iter().find_map(|machine| machine.lacks(memory)) {
            _ if !is_asked && !arguments.memory.is_empty() => {}
            None => kinds.push(memory),
            Some(reason) if is_asked => {
                return Err(Failure::Missing(format!(
                    "cannot test {} memory: {reason}; `slingrail doctor` says more",
                    memory.name()
                )));
            }
            Some(reason) => skipped.push(Skipped { memory, reason }),
        }
    }
    let routes = routes(&pair.machines);
    let progress = output.progress(routes.len() * kinds.len());
    let idle_slingshot = |machine: &Machine| {
        let error = Some(format!("on {}: {}", machine.host, machine.fallback.as_ref()?));
        Some(Case {
            rail: "slingshot".into(),
            memory: MemoryKind::Host,
            places: None,
            outcomes: Vec::new(),
            error,
        })
    };
    let mut cases: Vec<_> = pair.machines.iter().filter_map(idle_slingshot).collect();
    cases.dedup_by(|a, b| a.error == b.error);
    for (name, rails) in &routes {
        for &memory in &kinds {
            progress.set_message(format!("{name}, {} memory", memory.name()));
            cases.push(run_case(pair, name, rails, memory));
            progress.inc(1);
            if pair.is_broken() {
                break;
            }
        }
        if pair.is_broken() {
            break;
        }
    }
    Ok(SelftestReport {
        version: env!("CARGO_PKG_VERSION").into(),
        time: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
        manner: pair.manner.clone(),
        passed: cases.iter().all(|case| case.error.is_none()),
        machines: pair.machines.clone(),
        warnings: pair.warnings(),
        cases,
        skipped,
    })
}

/// The engines that an application gets, and then each NIC alone, where no other can stand in.
///
/// A NIC is paired with the peer's NIC of the same name, or else with all of the peer's NICs.
fn routes([ours, theirs]: &[Machine; 2]) -> Vec<(String, [Rails; 2])> {
    let mut routes = vec![("default".to_owned(), [Rails::Usual, Rails::Usual])];
    if ours.provider.is_none() || theirs.provider.is_none() {
        return routes;
    }
    for nic in &ours.nics {
        let other =
            if theirs.nics.contains(nic) { Rails::Only(nic.clone()) } else { Rails::Network };
        routes.push((nic.clone(), [Rails::Only(nic.clone()), other]));
    }
    for nic in theirs.nics.iter().filter(|nic| !ours.nics.contains(nic)) {
        routes.push((format!("peer's {nic}"), [Rails::Network, Rails::Only(nic.clone())]));
    }
    routes
}

/// Leaves the engines open, and a buffer of 8 MiB registered on each.
pub fn run_case(pair: &mut Pair, name: &str, rails: &[Rails; 2], memory: MemoryKind) -> Case {
    let mut case =
        Case { rail: name.into(), memory, places: None, outcomes: Vec::new(), error: None };
    case.error = test(pair, rails, &mut case).err().map(|failure| failure.to_string());
    case
}

fn test(pair: &mut Pair, rails: &[Rails; 2], case: &mut Case) -> Result<(), Failure> {
    pair.open(rails)?;
    // A GPU caches a peer GPU's memory differently, which two sides on one GPU would not show.
    let is_apart = rails[0] == Rails::Usual && pair.machines[0].host == pair.machines[1].host;
    case.places = Some(pair.expose_on([case.memory; 2], BUFFER_BYTES, is_apart)?);
    for direction in [Direction::Write, Direction::Read] {
        let outcome = match (&rails[0], direction) {
            (Rails::Usual, Direction::Write) => move_once_connected(pair, direction),
            _ => move_and_verify(pair, direction),
        };
        let outcome = outcome.and_then(|outcome| match case.memory {
            MemoryKind::Host => Ok(outcome),
            _ => Ok(Outcome { rewrites: rewrite::run(pair, direction)?, ..outcome }),
        });
        case.outcomes.push(
            outcome
                .map_err(|failure| Failure::Failed(format!("{}: {failure}", direction.name())))?,
        );
    }
    Ok(())
}

/// A first transfer does not wait for NICs that are still connecting, so it may not be spread over
/// those that later ones take.
fn move_once_connected(pair: &mut Pair, direction: Direction) -> Result<Outcome, Failure> {
    let mut outcome = move_and_verify(pair, direction)?;
    for pause in CONNECTING_PAUSES {
        let nics = &pair.machines[0].nics;
        let used = nics.iter().filter(|nic| outcome.rails.contains(nic)).count();
        if used == 0 || used == nics.len() {
            break;
        }
        thread::sleep(pause);
        let again = move_and_verify(pair, direction)?;
        outcome = Outcome { retries: outcome.retries + again.retries, ..again };
    }
    Ok(outcome)
}

fn move_and_verify(pair: &mut Pair, direction: Direction) -> Result<Outcome, Failure> {
    pair.fill(direction)?;
    let (before, mut notifications, mut paths) = (pair.counters(), Vec::new(), Vec::new());
    for layout in &LAYOUTS {
        let notification = format!("{} {} x {}", direction.name(), layout.count, layout.len);
        let (transfer, start) =
            (pair.prepare(direction, layout.len, &layout.pieces())?, pair.counters());
        transfer.post(Some(notification.as_bytes()))?;
        transfer.wait()?;
        notifications.push(notification);
        paths.push(pair::path(&pair.carried_since(&start)));
    }
    pair.verify(direction, &LAYOUTS, &notifications)?;
    let carried = pair.carried_since(&before);
    Ok(Outcome {
        direction,
        bytes: carried.iter().map(|rail| rail.counters.bytes).sum(),
        retries: carried.iter().map(|rail| rail.counters.retries).sum(),
        rails: carried
            .into_iter()
            .filter(|rail| rail.counters.bytes > 0)
            .map(|rail| rail.rail)
            .collect(),
        small_pieces_path: paths.pop().unwrap_or_default(),
        path: paths.swap_remove(0),
        rewrites: 0,
    })
}
