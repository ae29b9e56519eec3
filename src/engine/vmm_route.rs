//! Gets VMM memory onto a provider that classifies memory itself, and checks that it got there.
//!
//! Such a provider takes a chunk at its own address only if ROCr calls that GPU memory and the
//! drivers agree. Otherwise it is given a second mapping of the same pages, which both know.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use super::core::Core;
use super::offer::Offer;
use super::registrations::Segment;
use crate::device::{Alias, Chunk, Device, DeviceError, Runtime, Stream};
use crate::fabric::startup;
use crate::rail::{Registration, Sample};
use crate::sys::sync::lock;
use crate::wire::RemoteKey;

/// The application may be writing to the bytes that are compared.
const COMPARISONS: usize = 3;

/// The second mappings of VMM chunks: one for each chunk, whatever the number of regions in it.
#[derive(Default)]
pub(super) struct Aliases(Mutex<HashMap<(usize, usize), Weak<Alias>>>);

impl Aliases {
    fn of(&self, device: &Device, chunk: &Chunk) -> Result<Arc<Alias>, DeviceError> {
        let (mut known, key) = (lock(&self.0), (chunk.base, chunk.len));
        if let Some(alias) = known.get(&key).and_then(Weak::upgrade) {
            return Ok(alias);
        }
        if known.len() == known.capacity() {
            known.retain(|_, alias| alias.strong_count() > 0);
        }
        let alias = Arc::new(device.alias(chunk)?);
        known.insert(key, Arc::downgrade(&alias));
        Ok(alias)
    }
}

impl Core {
    /// The aliases have to outlive the registrations.
    ///
    /// # Safety
    ///
    /// As for `register`.
    pub(super) unsafe fn offer_vmm(
        &self,
        segments: &[Segment],
        device: &Device,
        rails: &[usize],
    ) -> (Offer<'_>, Vec<Arc<Alias>>) {
        // SAFETY: the caller's promise.
        let mut plain = unsafe { self.offer_checked(segments, device, rails) };
        if !plain.taken.is_empty() || device.runtime() != Runtime::Hip {
            return (plain, Vec::new());
        }
        let mut segments = segments.to_vec();
        let alias = |segment: &mut Segment| {
            let alias =
                self.aliases.of(device, &segment.chunk).map_err(|error| error.to_string())?;
            segment.shift = alias.chunk.base.wrapping_sub(segment.chunk.base);
            Ok(alias)
        };
        let aliases: Result<Vec<_>, String> = if startup::rocr_exports_are_off() {
            segments.iter_mut().filter(|segment| segment.chunk.vmm).map(alias).collect()
        } else {
            Err("libfabric may ask ROCr for a dma-buf, which VMM memory has not; start the \
                 program with FI_HMEM_ROCR_USE_DMABUF=0"
                .into())
        };
        match aliases {
            Ok(aliases) => {
                // SAFETY: the caller's promise, and an alias lasts as long as it is registered.
                let offer = unsafe { self.offer_checked(&segments, device, rails) };
                let aliases = if offer.taken.is_empty() { Vec::new() } else { aliases };
                (offer, aliases)
            }
            Err(reason) => {
                plain.refusals.iter_mut().for_each(|(_, given)| given.clone_from(&reason));
                (plain, Vec::new())
            }
        }
    }

    unsafe fn offer_checked(
        &self,
        segments: &[Segment],
        device: &Device,
        rails: &[usize],
    ) -> Offer<'_> {
        // SAFETY: the caller's promise.
        let mut offer = unsafe { self.offer(segments, Some(device), rails) };
        let Some((nearest, registrations)) = offer.taken.first() else { return offer };
        let check = |index: usize| {
            let registration = &registrations[index];
            // SAFETY: the caller's promise.
            let compare =
                || unsafe { self.compare(device, &segments[index], *nearest, registration) };
            self.registrations[*nearest].check(registration.handle, compare)
        };
        if let Err(reason) = check(0).and_then(|()| check(segments.len() - 1)) {
            offer.refusals.insert(0, (&self.rails[*nearest], reason));
            offer.taken.drain(..).for_each(|(rail, done)| self.take_back(rail, &done));
        }
        offer
    }

    /// Reads a segment's last bytes through the NIC and through the GPU. Nothing is written.
    unsafe fn compare(
        &self,
        device: &Device,
        segment: &Segment,
        rail: usize,
        registration: &Registration,
    ) -> Result<(), String> {
        let len = segment.len.min(size_of::<Sample>());
        let offset = segment.len - len;
        let from =
            RemoteKey { origin: registration.key.origin + offset as u64, ..registration.key };
        let stream = Stream::shared(device).map_err(|error| error.to_string())?;
        let by_gpu = || {
            let mut bytes = vec![0; len];
            // SAFETY: the caller's promise.
            let read = unsafe { stream.read_raw(segment.address + offset, &mut bytes) };
            read.map(|()| bytes).map_err(|error| error.to_string())
        };
        for _ in 0..COMPARISONS {
            let before = by_gpu()?;
            let Some(by_nic) = self.registrations[rail].registrar.read_back(from, len)? else {
                return Ok(());
            };
            let mut bytes = before.into_iter().zip(by_gpu()?).zip(by_nic);
            if bytes.all(|((before, after), by_nic)| before != after || by_nic == before) {
                return Ok(());
            }
        }
        Err("the NIC reads other bytes than the GPU holds; please report this, with the output of \
             `slingrail selftest`"
            .into())
    }
}
