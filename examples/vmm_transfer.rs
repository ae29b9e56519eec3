//! Writes pages of one GPU's VMM buffer into another's, through the Rust API.
//!
//! ```sh
//! cargo run --example vmm_transfer                            # on an AMD or NVIDIA GPU
//! scripts/with-sim rocm -- cargo run --example vmm_transfer   # without one
//! ```
//!
//! Both engines live in this process. Between processes, only the two metadata blobs would travel.

use std::error::Error;
use std::sync::Arc;

use slingrail::vmm::Allocator;
use slingrail::{Descriptor, Device, Engine, Operation, Settings};

const PAGE: usize = 64 << 10;
const PAGES: usize = 128;

fn main() -> Result<(), Box<dyn Error>> {
    let devices = Device::all()?;
    let (Some(first), Some(last)) = (devices.first(), devices.last()) else {
        return Err("no GPU was found; `scripts/with-sim rocm` simulates some".into());
    };
    let mut settings = Settings::default();
    settings.set("provider", "shm")?; // Only this host. Leave it out to use the network too.

    let decode = Engine::new("decode", settings.clone())?;
    let target = Arc::new(Allocator::new(last)?.allocate(PAGES * PAGE)?);
    // The region holds the buffer, so its pages cannot be unmapped under a transfer.
    let exposed = decode.register(target.clone())?;

    let prefill = Engine::new("prefill", settings)?;
    let source = Arc::new(Allocator::new(first)?.allocate(PAGES * PAGE)?);
    let cache: Vec<u8> = (0..PAGES * PAGE).map(|index| (index % 251) as u8).collect();
    source.write(0, &cache)?;
    let local = prefill.register(source)?;

    let peer = prefill.add_peer(&decode.metadata())?;
    let remote = peer.load_region(&exposed.metadata())?;
    let reversed = (0..PAGES).map(|page| Descriptor {
        local: &local,
        local_offset: page * PAGE,
        remote: &remote,
        remote_offset: (PAGES - 1 - page) * PAGE,
        len: PAGE,
    });
    let transfer = peer.prepare(Operation::Write, reversed)?;
    transfer.post(Some(b"request 7"))?;
    transfer.wait()?;

    // Done means delivered: the bytes and then the notification are at the target.
    let notification = decode.notifications().pop().ok_or("no notification arrived")?;
    let mut landed = vec![0; PAGES * PAGE];
    target.read(0, &mut landed)?;
    if !landed.chunks(PAGE).rev().eq(cache.chunks(PAGE)) {
        return Err("the pages differ".into());
    }
    println!(
        "Verified {PAGES} pages from GPU {} ({}) to GPU {} ({}), notified as {:?}",
        first.pci_bus_id(),
        local.path(),
        last.pci_bus_id(),
        exposed.path(),
        String::from_utf8_lossy(&notification.message),
    );
    Ok(())
}
