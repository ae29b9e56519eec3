//! One large host transfer over 1, 2 and 4 rate-limited NICs of the simulated cxi. It shows how well
//! the engine fills its rails, and says nothing of a real NIC's speed.
//!
//! ```sh
//! SIM_CXI_RATE=250 scripts/with-sim cxi -- cargo bench --bench rails
//! ```

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Instant;

use slingrail::{Descriptor, Engine, HostBuffer, Operation, Result, Settings};

const BYTES: usize = 256 << 20;
const REPEATS: usize = 5;
/// What four rails have to reach, as a multiple of one.
const TARGET: f64 = 3.6;

/// The median rate in MB/s, with the first `rails` NICs on each side.
fn measure(operation: Operation, rails: usize) -> Result<f64> {
    let mut settings = Settings::default();
    settings.nics = (0..rails).map(|nic| format!("cxi{nic}")).collect();
    let (near, far) = (Engine::new("near", settings.clone())?, Engine::new("far", settings)?);
    let (here, there) = (Arc::new(HostBuffer::new(BYTES)?), Arc::new(HostBuffer::new(BYTES)?));
    let (local, exposed) = (near.register(here.clone())?, far.register(there.clone())?);
    let (source, sink) = if operation == Operation::Write { (here, there) } else { (there, here) };
    let mut bytes = vec![0; BYTES];
    fastrand::fill(&mut bytes);
    source.write(0, &bytes)?;

    let peer = near.add_peer(&far.metadata())?;
    let remote = peer.load_region(&exposed.metadata())?;
    let all = Descriptor {
        local: &local,
        local_offset: 0,
        remote: &remote,
        remote_offset: 0,
        len: BYTES,
    };
    let transfer = peer.prepare(operation, [all])?;
    let mut rates = Vec::new();
    for _ in 0..REPEATS {
        let start = Instant::now();
        transfer.post(None)?;
        transfer.wait()?;
        rates.push(BYTES as f64 / 1e6 / start.elapsed().as_secs_f64());
    }

    let mut landed = vec![0; BYTES];
    sink.read(0, &mut landed)?;
    assert!(landed == bytes, "the wrong bytes arrived");
    rates.sort_by(f64::total_cmp);
    Ok(rates[REPEATS / 2])
}

fn main() -> Result<ExitCode> {
    let (Ok(_), Ok(limit)) = (std::env::var("SIM_CXI_RUN"), std::env::var("SIM_CXI_RATE")) else {
        eprintln!(
            "skipped: run SIM_CXI_RATE=250 scripts/with-sim cxi -- cargo bench --bench rails"
        );
        return Ok(ExitCode::SUCCESS);
    };
    println!("SIMULATED NICs of {limit} MB/s; {} MiB of host memory", BYTES >> 20);
    println!("{:<9} {:>5} {:>8} {:>8}", "operation", "rails", "MB/s", "speed-up");
    let mut status = ExitCode::SUCCESS;
    for (name, operation) in [("write", Operation::Write), ("read", Operation::Read)] {
        let mut one_rail = None;
        for rails in [1, 2, 4] {
            let rate = measure(operation, rails)?;
            let speed_up = rate / *one_rail.get_or_insert(rate);
            println!("{name:<9} {rails:>5} {rate:>8.0} {speed_up:>8.2}");
            if rails == 4 && speed_up < TARGET {
                eprintln!("that is below the target of {TARGET}");
                status = ExitCode::FAILURE;
            }
        }
    }
    Ok(status)
}
