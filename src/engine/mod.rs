//! The public API: an engine, and handles to its regions, peers and transfers.

mod callers;
mod driver;
mod exit;
mod host_buffer;
mod peer;
mod placement;
mod region;
mod register;
mod spin;
mod transfer;

use std::collections::HashSet;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use slingrail_topology::PciAddress;

use self::driver::Driver;
pub use self::host_buffer::HostBuffer;
pub use self::peer::{Descriptor, Peer};
use self::placement::Placement;
pub use self::region::{Path, Region, RemoteRegion};
pub use self::transfer::Transfer;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::memory::Memory;
use crate::protocol::{Counters, Identity, Inbox, Node, Notification};
use crate::rail::{self, Traits};
use crate::settings::Settings;
use crate::sync::lock;
use crate::sys::process::random;
use crate::wire::{self, EngineMetadata, MAX_NAME_BYTES, MAX_NOTIFICATION_BYTES, Metadata};

/// What the handles share.
struct Core {
    driver: Arc<Driver>,
    identity: Identity,
    settings: Settings,
    rails: Arc<[Traits]>,
    placement: Placement,
    inbox: Arc<Inbox>,
    warnings: Mutex<HashSet<String>>,
}

impl Core {
    fn seal(&self, message: &[u8]) -> Result<Vec<u8>> {
        Error::check_limit(
            "the size of a notification in bytes",
            MAX_NOTIFICATION_BYTES,
            message.len(),
        )?;
        Ok(wire::seal_note(&self.identity.name, message))
    }

    fn warn_once(&self, warning: String) {
        let mut warnings = lock(&self.warnings);
        if warnings.len() < 64 && warnings.insert(warning.clone()) {
            tracing::warn!("{warning}");
        }
    }
}

/// One of an engine's ways out, and what it has carried.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct RailInfo {
    /// The NIC's domain, such as `cxi0` or `eth0`. The rails within a host are `host` and `shm`.
    pub name: String,
    /// The libfabric provider, or `host` for the kernel's cross-process copy.
    pub provider: String,
    /// Whether it leads to other hosts.
    pub is_network: bool,
    /// Where the NIC is, if the provider says.
    pub pci_bus_id: Option<PciAddress>,
    /// The totals of the transfers that we started on it.
    pub counters: Counters,
}

/// Moves memory between this process and its peers. It can be shared between threads.
///
/// Dropping it cancels all transfers and closes the rails. Handles that outlive it are harmless,
/// and report [`Error::Closed`].
pub struct Engine(Arc<Core>);

impl Engine {
    /// Opens a rail on each usable NIC. Peers see `name` as the sender of our notifications.
    pub fn new(name: &str, settings: Settings) -> Result<Self> {
        Error::check_limit("the length of an engine's name", MAX_NAME_BYTES, name.len())?;
        let settings = settings.with_environment()?;
        let identity = Identity { name: name.into(), instance: random(), secret: random() };
        let inbox = Arc::new(Inbox::new(settings.notification_limit));
        let node = Node::new(
            identity.clone(),
            rail::open_rails(&settings)?,
            inbox.clone(),
            settings.timeout,
            Instant::now(),
        );
        let rails = node.traits().clone();
        let placement = Placement::new(&settings, &rails)?;
        let driver = Driver::new(node)?;
        if settings.progress_thread {
            driver.start_thread(placement.cpus())?;
        }
        exit::close_at_exit(&driver);
        let names: Vec<_> =
            rails.iter().map(|rail| format!("{} ({})", rail.name, rail.address.provider)).collect();
        tracing::info!("engine {name:?} has the rails {}", names.join(", "));
        Ok(Self(Arc::new(Core {
            driver,
            identity,
            settings,
            rails,
            placement,
            inbox,
            warnings: Mutex::default(),
        })))
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.0.identity.name
    }

    /// What a peer passes to [`add_peer`](Self::add_peer). It never changes, and it is a secret:
    /// whoever has it and a region's metadata can read and write that region.
    pub fn metadata(&self) -> Vec<u8> {
        let Core { identity, settings, rails, .. } = &*self.0;
        let Identity { name, instance, secret } = identity.clone();
        let rails = rails.iter().map(|rail| rail.address.clone()).collect();
        let (active, notification_limit) =
            (settings.progress_thread, settings.notification_limit as u64);
        EngineMetadata { name, instance, secret, active, notification_limit, rails }.encode()
    }

    /// Registers host or GPU memory, which the region keeps alive.
    pub fn register(&self, memory: Arc<impl Memory>) -> Result<Region> {
        // SAFETY: `Memory` promises that the range stays while the region holds the `Arc`.
        let mut region = unsafe { self.register_raw(memory.address(), memory.size()) }?;
        region._owner = Some(memory);
        Ok(region)
    }

    /// Registers memory that something else owns. The address tells whether it is on a GPU.
    ///
    /// # Safety
    ///
    /// Until the region is dropped, the range must stay mapped to the same pages, readable and
    /// writable, and no Rust reference may point into it.
    pub unsafe fn register_raw(&self, address: usize, size: usize) -> Result<Region> {
        // SAFETY: the caller's promise.
        unsafe { self.register_located(address, size, Device::of(address)?) }
    }

    /// # Safety
    ///
    /// As for `register_raw`, and `device` is what `Device::of` gave.
    pub(crate) unsafe fn register_located(
        &self,
        address: usize,
        size: usize,
        device: Option<Device>,
    ) -> Result<Region> {
        // SAFETY: the caller's promise, and the region withdraws it when dropped.
        let (inner, path) = unsafe { self.0.register(address, size, device) }?;
        let region = Region { core: self.0.clone(), inner, path, _owner: None };
        tracing::info!("registered {region:?}");
        Ok(region)
    }

    /// Loads another engine's metadata, or our own. Nothing is sent until there is work.
    pub fn add_peer(&self, metadata: &[u8]) -> Result<Peer> {
        let metadata = EngineMetadata::decode(metadata)?;
        let contact = self.0.driver.with_node(|node| node.add_peer(metadata))??;
        let mut rails: Vec<_> =
            contact.lanes.iter().map(|lane| self.0.rails[lane.local].name.as_str()).collect();
        rails.sort_unstable();
        rails.dedup();
        tracing::info!("peer {:?} is reached by {}", contact.metadata.name, rails.join(", "));
        Ok(Peer { core: self.0.clone(), contact })
    }

    /// Takes the notifications that have arrived, each sender's in order. It does not wait.
    pub fn notifications(&self) -> Vec<Notification> {
        self.0.driver.poll(None);
        let (notifications, has_news) = self.0.inbox.collect();
        if has_news {
            let _ = self.0.driver.with_node(|node| node.post(0));
        }
        notifications
    }

    /// Does one bounded turn of work. An engine without a progress thread moves only within this
    /// and the other calls that poll or wait.
    pub fn progress(&self) {
        self.0.driver.poll(None);
    }

    /// Its rails, with their counters.
    pub fn rails(&self) -> Vec<RailInfo> {
        let counters =
            self.0.driver.with_node(|node| node.rail_counters().to_vec()).unwrap_or_default();
        let describe = |(rail, counters): (&Traits, Counters)| RailInfo {
            name: rail.name.clone(),
            provider: rail.address.provider.clone(),
            is_network: rail.role.is_network(),
            pci_bus_id: rail.pci,
            counters,
        };
        self.0.rails.iter().zip(counters).map(describe).collect()
    }

    /// Logs the counters of each rail and peer, at the level `info`.
    pub fn log_counters(&self) {
        self.rails()
            .iter()
            .for_each(|rail| tracing::info!("rail {}: {:?}", rail.name, rail.counters));
        let peers = self.0.driver.with_node(|node| {
            node.peer_counters()
                .map(|(contact, counters)| (contact.name(), counters))
                .collect::<Vec<_>>()
        });
        peers
            .iter()
            .flatten()
            .for_each(|(name, counters)| tracing::info!("peer {name:?}: {counters:?}"));
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.0.driver.close();
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "engine {:?}", self.name())
    }
}
