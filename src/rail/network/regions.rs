//! The registrations of one libfabric domain.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::checker::Checker;
use crate::fabric::{Domain, Endpoint, Exposure, MemoryRegion, Profile};
use crate::rail::registry::Registry;
use crate::rail::{Registrar, Registration, Sample};
use crate::sync::lock;
use crate::sys::descriptors;
use crate::wire::RemoteKey;

/// The checker is opened when it is first needed.
type Parents = (Mutex<Option<Checker>>, Arc<Endpoint>, Arc<Domain>);

pub(super) struct DomainRegions {
    registry: Registry<MemoryRegion, Parents>,
    /// The calls under way, counted where a poll holds the provider's lock while it moves bytes.
    callers: Option<AtomicUsize>,
}

impl DomainRegions {
    pub fn new(domain: &Arc<Domain>, receiver: &Arc<Endpoint>, profile: &Profile) -> Self {
        Self {
            registry: Registry::new((Mutex::default(), receiver.clone(), domain.clone())),
            callers: profile.software.then(AtomicUsize::default),
        }
    }

    pub fn close(&self) {
        self.registry.close();
    }

    /// Closes the registrations, and no endpoint.
    pub fn withdraw_all(&self) {
        self.registry.clear();
    }

    /// Whether the worker should skip a poll. The provider's lock is not fair, so a busy worker
    /// would keep it for good.
    #[inline]
    pub fn wants_the_provider(&self) -> bool {
        self.callers.as_ref().is_some_and(|callers| callers.load(Relaxed) > 0)
    }

    fn ahead_of_the_worker<T>(&self, call: impl FnOnce() -> T) -> T {
        self.callers.iter().for_each(|callers| _ = callers.fetch_add(1, Relaxed));
        let result = call();
        self.callers.iter().for_each(|callers| _ = callers.fetch_sub(1, Relaxed));
        result
    }
}

impl Registrar for DomainRegions {
    unsafe fn register(&self, range: Exposure) -> Result<Registration, String> {
        self.registry.while_open(|regions, (_, receiver, domain)| {
            // SAFETY: the caller's promise.
            let register = || unsafe { MemoryRegion::register(domain, Some(receiver), range) };
            Registration::keep(self.ahead_of_the_worker(register), regions)
        })
    }

    fn read_back(&self, from: RemoteKey, len: usize) -> Result<Option<Sample>, String> {
        self.registry.while_open(|_, (checker, receiver, domain)| {
            let mut checker = lock(checker);
            if checker.is_none() {
                let opened = descriptors::sealing(|| Checker::new(domain, receiver));
                *checker = opened.inspect_err(|error| tracing::debug!("no checker: {error}")).ok();
            }
            checker.as_mut().map_or(Ok(None), |checker| checker.read(from, len))
        })
    }

    fn deregister(&self, handle: usize) {
        self.ahead_of_the_worker(|| self.registry.remove(handle));
    }
}
