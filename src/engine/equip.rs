//! What an engine keeps for each GPU that it has seen. It is made on the caller's thread, since that
//! can block.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::core::{Core, relaying_workers};
use super::depot_memory::{GpuSlots, SLOT_BYTES};
use super::hub::HOME;
use crate::bits;
use crate::device::Device;
use crate::error::Result;
use crate::rail::Role;
use crate::route::Depot;
use crate::settings::GpuPath;
use crate::sync::lock;
use crate::worker::{Gear, GpuLauncher, StreamCopies};

#[derive(Clone)]
pub(super) struct Equipped {
    /// Its memory can be mapped by peers on this host, and it can map theirs.
    pub maps: bool,
    pub depots: Vec<Arc<Depot>>,
}

pub(super) type Gpus = Mutex<HashMap<Device, Arc<Mutex<Option<Equipped>>>>>;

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
        let slots =
            GpuSlots::new(device, &self.registrations[rail], &self.crew.chores, &self.warnings)?;
        let seat = (self.rails[rail].worker, self.rails[rail].place);
        Some(Depot::new(
            (rail, seat),
            SLOT_BYTES,
            self.rails[rail].tuning.retry_window,
            Arc::new(slots),
        ))
    }
}
