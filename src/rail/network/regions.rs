//! The registrations of one libfabric domain.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::exposed::RemoteRegions;
use crate::fabric::{Domain, Endpoint, FabricError, MemoryRange, MemoryRegion};
use crate::rail::registry::Registry;
use crate::rail::{ListEntries, Registrar, Registration, Sample};
use crate::sys::sync::lock;
use crate::wire::{RemoteKey, RmaTarget};

pub(super) struct DomainRegions {
    /// Where rkeys can change, the remotely accessible MRs. `registry` then has only local ones.
    exposed: Mutex<Option<RemoteRegions>>,
    registry: Registry<MemoryRegion, (Arc<Endpoint>, Arc<Domain>)>,
    changes_keys: bool,
    list_entries: Option<ListEntries>,
    /// Calls in progress. Counted only where a poll holds the provider's lock while it moves data.
    callers: Option<AtomicUsize>,
}

impl DomainRegions {
    pub fn new(
        domain: &Arc<Domain>,
        receiver: &Arc<Endpoint>,
        list_entries: Option<ListEntries>,
    ) -> Result<Self, FabricError> {
        let changes_keys = domain.profile.changes_keys;
        Ok(Self {
            exposed: changes_keys.then(|| RemoteRegions::open(domain)).transpose()?.into(),
            registry: Registry::new((receiver.clone(), domain.clone())),
            changes_keys,
            list_entries,
            callers: domain.profile.software.then(AtomicUsize::default),
        })
    }

    pub fn close(&self) {
        *lock(&self.exposed) = None;
        self.registry.close();
    }

    /// Closes the registrations, and no endpoint on which we post.
    pub fn withdraw_all(&self) {
        *lock(&self.exposed) = None;
        self.registry.clear();
    }

    /// Blocks during a change of rkeys, as every method but `poll` does.
    pub fn rma_target(&self) -> Option<RmaTarget> {
        lock(&self.exposed).as_ref()?.target()
    }

    pub fn change_keys(&self) -> Result<(), FabricError> {
        lock(&self.exposed).as_mut().map_or(Ok(()), RemoteRegions::change_keys)
    }

    pub fn poll(&self) {
        if let Ok(exposed) = self.exposed.try_lock() {
            exposed.iter().for_each(RemoteRegions::poll);
        }
    }

    /// Whether the worker should skip a poll. The provider's lock is not fair, so a busy worker
    /// would starve registration.
    #[inline]
    pub fn has_waiting_callers(&self) -> bool {
        self.callers.as_ref().is_some_and(|callers| callers.load(Relaxed) > 0)
    }

    fn with_worker_paused<T>(&self, call: impl FnOnce() -> T) -> T {
        self.callers.iter().for_each(|callers| _ = callers.fetch_add(1, Relaxed));
        let result = call();
        self.callers.iter().for_each(|callers| _ = callers.fetch_sub(1, Relaxed));
        result
    }
}

impl Registrar for DomainRegions {
    unsafe fn register(&self, range: MemoryRange) -> Result<Registration, String> {
        let access = if self.changes_keys { range.access.private() } else { range.access };
        let mut registration = self.registry.while_open(|regions, (receiver, domain)| {
            let range = MemoryRange { access, ..range };
            // SAFETY: the caller's promise.
            let register = || unsafe { MemoryRegion::register(domain, Some(receiver), range) };
            Registration::keep(self.with_worker_paused(register), regions)
        })?;
        if access != range.access {
            // SAFETY: the caller's promise.
            let add =
                |exposed: &mut RemoteRegions| unsafe { exposed.add(registration.handle, range) };
            let key = match lock(&self.exposed).as_mut().map(add) {
                Some(added) => added.map_err(|error| error.explain_registration()),
                None => Err("the engine has been closed".into()),
            };
            registration.key.key =
                key.inspect_err(|_| self.registry.remove(registration.handle))?;
        }
        Ok(registration)
    }

    fn read_back(&self, from: RemoteKey, len: usize) -> Result<Option<Sample>, String> {
        lock(&self.exposed).as_mut().map_or(Ok(None), |exposed| exposed.read_back(from, len))
    }

    fn deregister(&self, handle: usize) {
        lock(&self.exposed).iter_mut().for_each(|exposed| exposed.remove(handle));
        self.with_worker_paused(|| self.registry.remove(handle));
    }

    fn list_entries(&self) -> Option<&ListEntries> {
        self.list_entries.as_ref()
    }
}
