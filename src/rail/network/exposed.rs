//! The remotely accessible MRs, on a provider where they have a dedicated endpoint.
//!
//! Closing that endpoint stops all incoming RMA, including the NIC's late retries. The MRs then
//! move to a new endpoint, under new rkeys. No worker posts on the endpoint, so none waits for its
//! lock, which the provider holds while its driver closes an MR.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::checker::Checker;
use crate::device::Device;
use crate::fabric::{
    Access, AddressVector, CompletionQueue, Domain, Endpoint, FabricError, MemoryRange,
    MemoryRegion,
};
use crate::rail::Sample;
use crate::sys::process::random;
use crate::sys::{descriptors, logging};
use crate::wire::{RemoteKey, RmaTarget};

/// Set in every key and in no mask, so that no key is one of the low ones that cxi treats specially.
const TOP_BIT: u32 = 1 << 31;

struct Entry {
    address: usize,
    len: usize,
    device: Option<Device>,
    access: Access,
    /// The rkey in the region's metadata, before masking.
    key: u32,
    /// `None` while rkeys change, or if registering again failed.
    region: Option<MemoryRegion>,
}

impl Entry {
    /// # Safety
    ///
    /// The range is still mapped.
    unsafe fn register(&mut self, domain: &Arc<Domain>, at: &Bound) -> Result<(), FabricError> {
        let Self { address, len, access, .. } = *self;
        let range =
            MemoryRange { address, len, device: self.device.as_ref(), dmabuf: None, access };
        let key = (self.key ^ at.target.mask).into();
        // SAFETY: the caller's promise.
        self.region =
            Some(unsafe { MemoryRegion::with_key(domain, Some(&at.endpoint), range, key) }?);
        Ok(())
    }
}

/// The endpoint of one generation.
struct Bound {
    /// Opened on first use.
    checker: Option<Checker>,
    endpoint: Arc<Endpoint>,
    cq: Arc<CompletionQueue>,
    target: RmaTarget,
}

impl Bound {
    fn open(domain: &Arc<Domain>) -> Result<Self, FabricError> {
        let (av, cq) = (AddressVector::open(domain)?, CompletionQueue::open(domain, 64)?);
        let endpoint = Arc::new(Endpoint::sender(domain, &cq, &av)?);
        let (name, mut target) = (
            endpoint.name()?,
            RmaTarget { mask: random() as u32 & !TOP_BIT, ..RmaTarget::default() },
        );
        let too_long = FabricError { call: "fi_getname", code: libc::ENAMETOOLONG };
        target.endpoint.get_mut(..name.len()).ok_or(too_long)?.copy_from_slice(&name);
        Ok(Self { checker: None, endpoint, cq, target })
    }
}

pub(super) struct RemoteRegions {
    /// By the handle of the same range's local-only registration.
    entries: FxHashMap<usize, Entry>,
    keys: FxHashSet<u32>,
    bound: Result<Bound, FabricError>,
    domain: Arc<Domain>,
}

impl RemoteRegions {
    pub fn open(domain: &Arc<Domain>) -> Result<Self, FabricError> {
        let ((entries, keys), bound) = (Default::default(), Ok(Bound::open(domain)?));
        Ok(Self { entries, keys, bound, domain: domain.clone() })
    }

    pub fn target(&self) -> Option<RmaTarget> {
        self.bound.as_ref().ok().map(|bound| bound.target)
    }

    /// Registers the range, and gives the rkey for its metadata.
    ///
    /// # Safety
    ///
    /// The range stays mapped until it is removed.
    pub unsafe fn add(&mut self, handle: usize, range: MemoryRange) -> Result<u64, FabricError> {
        let bound = self.bound.as_ref().map_err(Clone::clone)?;
        let mut keys = std::iter::repeat_with(|| random() as u32 | TOP_BIT);
        let key = keys.find(|key| !self.keys.contains(key)).unwrap_or(TOP_BIT);
        let MemoryRange { address, len, device, access, .. } = range;
        let mut entry = Entry { address, len, device: device.cloned(), access, key, region: None };
        // SAFETY: the caller's promise.
        unsafe { entry.register(&self.domain, bound) }?;
        self.keys.insert(key);
        self.entries.insert(handle, entry);
        Ok(key.into())
    }

    pub fn remove(&mut self, handle: usize) {
        self.entries.remove(&handle).inspect(|entry| _ = self.keys.remove(&entry.key));
    }

    /// Even on failure, nothing lands under the old rkeys once this returns.
    pub fn change_keys(&mut self) -> Result<(), FabricError> {
        self.entries.values_mut().for_each(|entry| entry.region = None);
        self.bound = Err(FabricError { call: "fi_endpoint", code: libc::EAGAIN });
        self.bound = descriptors::with_cloexec(|| Bound::open(&self.domain));
        let bound = self.bound.as_ref().map_err(Clone::clone)?;
        // SAFETY: the promise made to `add`.
        let register = |entry: &mut Entry| unsafe { entry.register(&self.domain, bound) };
        self.entries.values_mut().map(register).fold(Ok(()), Result::and)
    }

    /// Reads the events that the NIC writes for peers' operations that fail.
    pub fn poll(&self) {
        self.bound.iter().for_each(|bound| _ = bound.cq.poll(drop));
    }

    pub fn read_back(&mut self, from: RemoteKey, len: usize) -> Result<Option<Sample>, String> {
        let Ok(Bound { checker, endpoint, target, .. }) = &mut self.bound else { return Ok(None) };
        if checker.is_none() {
            let opened = descriptors::with_cloexec(|| Checker::new(&self.domain, endpoint));
            *checker = opened.inspect_err(|error| logging::debug!("no checker: {error}")).ok();
        }
        let from = RemoteKey { key: from.key ^ u64::from(target.mask), ..from };
        checker.as_mut().map_or(Ok(None), |checker| checker.read(from, len))
    }
}
