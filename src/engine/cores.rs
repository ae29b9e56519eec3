//! How many threads an engine takes by default.

use crate::rail::Threads;
use crate::settings::Settings;

/// The variables in which launchers give the number of processes on this node. Slurm writes `8(x2),4`.
const RANKS_ON_NODE: [&str; 5] = [
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "PALS_LOCAL_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",
];

pub(super) fn threads(settings: &Settings) -> Threads {
    match settings.threads {
        _ if !settings.progress_thread => Threads::One,
        Some(count) => Threads::Exactly(count),
        None => {
            // This count heeds both the affinity and the cgroup's quota.
            let allowed = std::thread::available_parallelism().map_or(1, usize::from);
            let ranks = RANKS_ON_NODE.iter().find_map(|name| std::env::var(name).ok());
            Threads::AtMost(fair_share(
                allowed,
                crate::sys::process::online_cpus(),
                ranks.as_deref(),
            ))
        }
    }
}

/// Half the CPUs that this process may use, or half its share of the node if that is less.
fn fair_share(allowed: usize, online: usize, ranks: Option<&str>) -> usize {
    let ranks = ranks.and_then(|ranks| ranks.trim().split(['(', ',']).next()?.parse().ok());
    allowed.min(online / ranks.unwrap_or(1).max(1)) / 2
}

#[test]
fn ranks_on_one_node_take_half_of_it_between_them() {
    assert_eq!(fair_share(64, 64, None), 32);
    assert_eq!(fair_share(64, 64, Some("8")), 4);
    assert_eq!(fair_share(64, 64, Some("8(x2),4")), 4);
    assert_eq!(fair_share(7, 64, Some("8")), 3);
    assert_eq!(fair_share(16, 64, Some("0")), 8);
    assert_eq!(fair_share(2, 64, Some("many")), 1);
}
