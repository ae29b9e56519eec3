//! The process's limits on locked memory and on descriptors.

use super::finding::Finding;
use super::network::NetworkCheck;
use crate::system::limits;
use crate::table;
use rustix::process::Resource;

/// Each connection, dma-buf and VMM handle takes a file descriptor, so the usual 1024 soon run out.
const ENOUGH_DESCRIPTORS: u64 = 4096;

pub fn locked_memory(network: &NetworkCheck) -> Finding {
    const CHECK: &str = "locked memory";
    let [Some(soft), hard] = limits(Resource::Memlock) else {
        return Finding::ok(CHECK, "unlimited");
    };
    let found = format!("limited to {}", table::size(soft as usize));
    if !network.is_hardware {
        return Finding::ok(CHECK, format!("{found}, which matters only to an RDMA NIC"));
    }
    let cure = match hard {
        None => "run `ulimit -l unlimited` before the application",
        Some(_) => {
            "ask the site for `ulimit -l unlimited`; `srun --propagate=NONE` takes the compute node's limit in place of the login node's"
        }
    };
    Finding::warning(
        CHECK,
        format!("{found}, so registering more host memory than that can fail"),
        cure,
    )
}

pub fn descriptors() -> Finding {
    const CHECK: &str = "descriptors";
    match limits(Resource::Nofile) {
        [None, _] => Finding::ok(CHECK, "unlimited"),
        [Some(soft), _] if soft >= ENOUGH_DESCRIPTORS => {
            Finding::ok(CHECK, format!("limited to {soft}"))
        }
        [Some(soft), hard] => Finding::warning(
            CHECK,
            format!(
                "limited to {soft}, and each connection, GPU registration and VMM chunk can take one"
            ),
            match hard.unwrap_or(65536) {
                hard if hard >= ENOUGH_DESCRIPTORS => {
                    format!("run `ulimit -n {hard}` before the application")
                }
                _ => format!(
                    "ask the site for a hard limit (`ulimit -Hn`) of at least {ENOUGH_DESCRIPTORS}"
                ),
            },
        ),
    }
}
