//! A rail's registrations, which any thread may add and remove until the rail closes.

use std::sync::{Mutex, PoisonError, RwLock};

use slab::Slab;

use super::Registration;
use crate::fabric::{FabricError, MemoryRegion};
use crate::sys::sync::lock;
use crate::wire::RemoteKey;

/// Dropping a `T` deregisters it. `P` is what registering needs, and is dropped last.
pub(super) struct Registry<T, P>(RwLock<Option<(Mutex<Slab<T>>, P)>>);

impl<T, P> Registry<T, P> {
    pub fn new(parents: P) -> Self {
        Self(RwLock::new(Some((Mutex::default(), parents))))
    }

    /// Runs `work`, and keeps the rail from closing meanwhile.
    pub fn while_open<R>(
        &self,
        work: impl FnOnce(&Mutex<Slab<T>>, &P) -> Result<R, String>,
    ) -> Result<R, String> {
        let open = self.0.read().unwrap_or_else(PoisonError::into_inner);
        let (entries, parents) = open.as_ref().ok_or("the engine has been closed")?;
        work(entries, parents)
    }

    pub fn remove(&self, handle: usize) {
        // A closed rail has already deregistered everything.
        let _ = self.while_open(|entries, _| {
            let entry = lock(entries).try_remove(handle);
            // Outside the lock, since deregistering can take long.
            drop(entry);
            Ok(())
        });
    }

    /// Deregisters all that is left, and keeps the parents.
    pub fn clear(&self) {
        let mut open = self.0.write().unwrap_or_else(PoisonError::into_inner);
        open.iter_mut().for_each(|(entries, _)| *entries = Mutex::default());
    }

    /// Deregisters all that is left. A thread that finds the registry closed may free the memory.
    pub fn close(&self) {
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

impl Registration {
    /// Stores a new memory region in `regions`, and describes it.
    pub(super) fn keep(
        registered: Result<MemoryRegion, FabricError>,
        regions: &Mutex<Slab<MemoryRegion>>,
    ) -> Result<Self, String> {
        let region = registered.map_err(|error| error.explain_registration())?;
        let (descriptor, key) =
            (region.descriptor(), RemoteKey { key: region.key(), origin: region.origin });
        Ok(Self { handle: lock(regions).insert(region), descriptor, key, shift: 0 })
    }
}
