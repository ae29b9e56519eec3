//! Explains why libfabric omits a Cassini NIC that the kernel has. libfabric only logs the reason.

use std::fs;
use std::path::Path;

use super::cxi;

const FILTER: &str = "FI_CXI_DEVICE_NAME";
/// The kernel's `NET_ADDR_SET`: the fabric manager has replaced the address that the NIC came with.
const ADDRESS_IS_SET: &str = "3";

/// Whether the user has told libfabric to leave the NIC out.
pub(crate) fn is_filtered_out(nic: &str) -> bool {
    cxi::environment(FILTER).is_some_and(|names| !names.contains(nic))
}

/// The cause and its fix, found by repeating the provider's checks in their order.
pub(crate) fn explain(nic: &str) -> String {
    if is_filtered_out(nic) {
        return format!("{FILTER} leaves it out; add it to {FILTER}, or unset that");
    }
    let device = Path::new(cxi::SYSFS).join(nic).join("device");
    let read = |path: &Path| fs::read_to_string(path).ok().map(|text| text.trim().to_owned());
    // The retry handler's event queue, or zero for none.
    if read(&device.join("properties/pct_eq")).as_deref() == Some("0") {
        return "its retry handler is not running; report it to the site, which starts the service \
                cxi_rh"
            .into();
    }
    let interfaces = fs::read_dir(device.join("net")).into_iter().flatten().flatten();
    let mut unaddressed = interfaces.filter(|interface| {
        read(&interface.path().join("addr_assign_type")).is_some_and(|it| it != ADDRESS_IS_SET)
    });
    match unaddressed.next() {
        Some(interface) => format!(
            "{} has no address from the fabric; report it to the site",
            interface.file_name().display()
        ),
        None => "its link is down, or its hsn interface is not in this network namespace; report \
                 it to the site, or give the container /dev/cxi* and the host's network"
            .into(),
    }
}
