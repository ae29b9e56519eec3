//! What an engine keeps for each GPU that it has seen. It is made on the caller's thread, since that
//! can block.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::bounce_memory::{GpuSlots, SLOT_BYTES};
use super::core::{Core, message_workers};
use crate::device::Device;
use crate::error::Result;
use crate::progress::EXPRESS_WORKER;
use crate::rail::Role;
use crate::rail::device::Launcher;
use crate::request::BouncePool;
use crate::settings::GpuPath;
use crate::sys::bits;
use crate::sys::sync::lock;
use crate::worker::{GpuResource, StreamCopies};

#[derive(Clone)]
pub(super) struct Equipped {
    /// Peers on this host can map the GPU's memory, and the GPU can map theirs.
    pub maps: bool,
    pub bounce_pools: Vec<Arc<BouncePool>>,
}

pub(super) type Gpus = Mutex<HashMap<Device, Arc<Mutex<Option<Equipped>>>>>;

impl Core {
    /// `near` are the rails that serve the device best.
    pub(super) fn equip_for(&self, device: &Device, near: u64) -> Result<Equipped> {
        // Each GPU has its own lock, so that a stuck GPU holds up no other.
        let gpu = lock(&self.gpus).entry(device.clone()).or_default().clone();
        let mut gpu = lock(&gpu);
        match &*gpu {
            Some(equipped) => Ok(equipped.clone()),
            None => Ok(gpu.insert(self.equip(device, near)?).clone()),
        }
    }

    fn equip(&self, device: &Device, near: u64) -> Result<Equipped> {
        let (progress, path) = (&self.progress, self.settings.gpu_path);
        let workers = if path == GpuPath::Direct { 0 } else { message_workers(&self.rails) };
        let copies = |worker| {
            Ok((
                worker,
                GpuResource::Copies(Box::new(StreamCopies::new(device, &progress.blocking_pool)?)),
            ))
        };
        let mut resource = bits::members(workers).map(copies).collect::<Result<Vec<_>>>()?;
        let maps = path != GpuPath::Staged && self.exporter.open(&progress.blocking_pool);
        let host =
            self.rails.iter().find(|it| it.role == Role::Host && it.worker == EXPRESS_WORKER);
        if let Some(host) = host.filter(|_| maps) {
            let (pool, timeout) = (&progress.blocking_pool, self.settings.timeout);
            let launcher = Launcher::new(device, &self.importer, pool, &self.warnings, timeout)?;
            resource.push((host.worker, GpuResource::Mapping(host.place, Box::new(launcher))));
        }
        resource.into_iter().for_each(|(worker, resource)| progress.add_gpu(worker, resource));

        let packs = |&rail: &usize| {
            let attributes = self.rails.get(rail);
            attributes
                .is_some_and(|attributes| attributes.role == Role::Hardware && attributes.takes_gpu)
        };
        let rails = bits::members(if path == GpuPath::Auto { near } else { 0 }).filter(packs);
        let bounce_pools = rails.filter_map(|rail| self.open_bounce_pool(device, rail)).collect();
        Ok(Equipped { maps, bounce_pools })
    }

    /// Without a bounce pool, small pieces are packed in host memory.
    fn open_bounce_pool(&self, device: &Device, rail: usize) -> Option<Arc<BouncePool>> {
        let slots = GpuSlots::new(
            device,
            &self.registrations[rail],
            &self.progress.blocking_pool,
            &self.warnings,
        )?;
        let owner = (self.rails[rail].worker, self.rails[rail].place);
        Some(BouncePool::new(
            (rail, owner),
            SLOT_BYTES,
            self.rails[rail].tuning.retry_window,
            Arc::new(slots),
        ))
    }
}
