//! What an engine keeps for each GPU that it has seen. It is made on the caller's thread, since that
//! can block.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::core::{Core, relaying_workers};
use super::hub::HOME;
use super::offer::Segment;
use crate::bits;
use crate::chores::Chores;
use crate::device::{Chunk, Device, DeviceBuffer};
use crate::error::Result;
use crate::memory::Memory;
use crate::rail::Role;
use crate::route::Depot;
use crate::settings::GpuPath;
use crate::sync::lock;
use crate::worker::{Gear, GpuLauncher, StreamCopies};

/// A Slingshot NIC carries this in 85 µs, which is several times what it costs to launch.
const SLOT_BYTES: usize = 2 << 20;

#[derive(Clone)]
pub(super) struct Equipped {
    /// Its memory can be mapped by peers on this host, and it can map theirs.
    pub maps: bool,
    pub depots: Vec<Arc<Depot>>,
}

pub(super) type Gpus = Mutex<HashMap<Device, Arc<Mutex<Option<Equipped>>>>>;

/// Freeing waits for every stream of the device, the model's included.
struct FreedAside(Option<DeviceBuffer>, Chores);

impl Drop for FreedAside {
    fn drop(&mut self) {
        let buffer = self.0.take();
        self.1.start(move || drop(buffer));
    }
}

impl std::fmt::Debug for FreedAside {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.0.fmt(formatter)
    }
}

impl Core {
    /// `near` are the rails that serve the device best.
    pub(super) fn equip_for(&self, device: &Device, near: u64) -> Result<Equipped> {
        // A lock for each, so that a stuck GPU holds up no other.
        let gpu = lock(&self.gpus).entry(device.clone()).or_default().clone();
        let mut gpu = lock(&gpu);
        match &*gpu {
            Some(equipped) => Ok(equipped.clone()),
            None => Ok(gpu.insert(self.equip(device, near)?).clone()),
        }
    }

    fn equip(&self, device: &Device, near: u64) -> Result<Equipped> {
        let (crew, path) = (&self.crew, self.settings.gpu_path);
        let workers = if path == GpuPath::Direct { 0 } else { relaying_workers(&self.rails) };
        let copies =
            |worker| Ok((worker, Gear::Copies(Box::new(StreamCopies::new(device, &crew.chores)?))));
        let mut gear = bits::members(workers).map(copies).collect::<Result<Vec<_>>>()?;
        let maps = path != GpuPath::Staged && crew.exporter.open(&crew.chores);
        if maps {
            let launcher = GpuLauncher::new(device, &crew.importer, &crew.chores, &self.warnings)?;
            gear.push((HOME, Gear::Launcher(Box::new(launcher))));
        }
        gear.into_iter().for_each(|(worker, gear)| crew.hub.seats[worker].equip(gear));

        let packs = |&rail: &usize| {
            let traits = self.rails.get(rail);
            traits.is_some_and(|traits| traits.role == Role::Hardware && traits.takes_gpu)
        };
        let rails = bits::members(if path == GpuPath::Auto { near } else { 0 }).filter(packs);
        let depots = rails.filter_map(|rail| self.open_depot(device, rail)).collect();
        Ok(Equipped { maps, depots })
    }

    /// Without one, small pieces are packed in host memory.
    fn open_depot(&self, device: &Device, rail: usize) -> Option<Arc<Depot>> {
        let warn = |error: &_| {
            self.warnings.once(format!("small pieces of GPU memory pass through the host: {error}"))
        };
        let buffer = DeviceBuffer::new(device, Depot::SLOTS * SLOT_BYTES).inspect_err(warn).ok()?;
        let (base, len) = (buffer.address(), buffer.size());
        let memory = FreedAside(Some(buffer), self.crew.chores.clone());
        let segment = Segment::within(Chunk { base, len, vmm: false }, base, len);
        // SAFETY: the rails have closed by the time that the core lets go of the depot. If the NIC
        // refuses it, it refuses the application's memory too, and that is reported.
        let (_, registrations) =
            unsafe { self.offer(&[segment], Some(device), &[rail]) }.taken.pop()?;
        let seat = (self.rails[rail].worker, self.rails[rail].place);
        Some(Depot::new((rail, seat), (base, SLOT_BYTES), *registrations.first()?, memory))
    }
}
