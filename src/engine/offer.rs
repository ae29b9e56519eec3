//! Offers memory to the rails, one segment at a time.

use super::core::Core;
use crate::bits;
use crate::device::{Chunk, Device, DmaBuf, Runtime};
use crate::fabric::{Access, Exposure, startup};
use crate::rail::{Registration, Role, Traits};
use crate::settings::GpuPath;

/// The part of a region that one registration covers.
#[derive(Clone, Copy)]
pub(super) struct Segment {
    pub address: usize,
    pub len: usize,
    /// The allocation or VMM mapping that it lies in.
    pub chunk: Chunk,
    /// What is added to its addresses, with wrapping, to get those that the rails are given.
    pub shift: usize,
    pub access: Access,
}

impl Segment {
    /// The part of the range that lies in `chunk`.
    pub fn within(chunk: Chunk, address: usize, len: usize) -> Self {
        let (start, end) = (chunk.base.max(address), (chunk.base + chunk.len).min(address + len));
        Self { address: start, len: end - start, chunk, shift: 0, access: Access::Full }
    }
}

/// A rail, and why it did not take a region.
pub(super) type Declined<'a> = (&'a Traits, String);

#[derive(Default)]
pub(super) struct Offer<'a> {
    /// Each rail that took it, nearest first, with a registration for each segment.
    pub taken: Vec<(usize, Vec<Registration>)>,
    pub refusals: Vec<Declined<'a>>,
}

/// The near rails, and then the others in a ring, so that each NIC is the spare of another.
fn nearest_first(rails: usize, near: u64) -> Vec<usize> {
    let first = bits::members(near).next().unwrap_or(0);
    let mut order: Vec<_> = (0..rails).collect();
    order.sort_by_key(|&rail| (!bits::has(near, rail), rail < first));
    order
}

impl Core {
    /// The rails that could take such memory, nearest first.
    pub(super) fn candidates(&self, is_gpu: bool, near: u64) -> Vec<usize> {
        let has_network = self.rails.iter().any(|rail| rail.role.is_network());
        let is_wanted = |rail: &Traits| match self.settings.gpu_path {
            GpuPath::Staged => false,
            // shm copies through small buffers of its own, at a tenth of our staging's rate. So it
            // is used only when it, or a direct path, is asked for.
            GpuPath::Auto => rail.role != Role::HostGpu || !has_network,
            GpuPath::Direct => true,
        };
        let mut rails = nearest_first(self.rails.len(), near);
        rails.retain(|&rail| {
            !is_gpu || (self.rails[rail].takes_gpu && is_wanted(&self.rails[rail]))
        });
        rails
    }

    /// # Safety
    ///
    /// As for `register`.
    pub(super) unsafe fn offer(
        &self,
        segments: &[Segment],
        device: Option<&Device>,
        rails: &[usize],
    ) -> Offer<'_> {
        // A region of many parts must leave room on the NICs that serve the node's other processes.
        let (mut offer, mut nics) = (Offer::default(), 0);
        for &index in rails {
            let rail = &self.rails[index];
            if nics >= (rail.profile.registrations_per_region / segments.len()).max(1) {
                self.warnings.once(format!(
                    "a region of {} VMM chunks is registered only on its nearest NICs, which \
                     limits failover; use larger chunks",
                    segments.len()
                ));
                continue;
            }
            // SAFETY: the caller's promise.
            match unsafe { self.register_on(index, segments, device) } {
                Ok(registrations) => {
                    nics += usize::from(rail.role.is_network());
                    offer.taken.push((index, registrations));
                }
                Err(reason) => offer.refusals.push((rail, reason)),
            }
        }
        offer
    }

    pub(super) fn take_back(&self, rail: usize, registrations: &[Registration]) {
        registrations.iter().for_each(|done| self.registrars[rail].deregister(done.handle));
    }

    /// Registers every segment, or none.
    unsafe fn register_on(
        &self,
        rail: usize,
        segments: &[Segment],
        device: Option<&Device>,
    ) -> Result<Vec<Registration>, String> {
        let is_unknown = |segment: &Segment| {
            segment.shift == 0
                && device.is_some_and(|device| !device.is_known_to_libfabric(&segment.chunk))
        };
        // libfabric would take it for host memory, and shm would crash in the first copy.
        if !self.rails[rail].profile.takes_dmabuf && segments.iter().any(is_unknown) {
            return Err("ROCr takes VMM memory for the host's before ROCm 7.1".into());
        }
        let mut done: Vec<Registration> = Vec::new();
        for segment in segments {
            // SAFETY: the caller's promise.
            match unsafe { self.register_segment(rail, segment, device) } {
                Ok(registration) => done.push(registration),
                Err(reason) => {
                    self.take_back(rail, &done);
                    return Err(match done.len() {
                        0 => reason,
                        count => format!("after {count} of {} parts, {reason}", segments.len()),
                    });
                }
            }
        }
        Ok(done)
    }

    unsafe fn register_segment(
        &self,
        rail: usize,
        segment: &Segment,
        device: Option<&Device>,
    ) -> Result<Registration, String> {
        let (profile, Segment { chunk, shift, access, .. }) = (self.rails[rail].profile, *segment);
        // With its cache off, which nothing tells us, cxi pairs an allocation's dma-buf with its
        // start, whatever address it is given. A VMM chunk it always takes to begin there.
        let may_export =
            |device: &Device| device.runtime() != Runtime::Hip || !startup::rocr_exports_are_off();
        let from_base =
            profile.exports_allocations && (chunk.vmm || device.is_some_and(may_export));
        let start = if from_base { chunk.base } else { segment.address };
        let export = device
            .filter(|_| profile.takes_dmabuf)
            .and_then(|device| device.export_dmabuf(&chunk).ok().flatten());
        let dmabuf = export
            .map(|export| DmaBuf { offset: export.offset + (start - chunk.base) as u64, ..export });
        let (address, len) = (start.wrapping_add(shift), segment.address + segment.len - start);
        let range = Exposure { address, len, device, dmabuf: dmabuf.as_ref(), access };
        // SAFETY: the caller's promise, and what precedes the range in its chunk is mapped too.
        let mut registration = unsafe { self.registrars[rail].register(range) }?;
        registration.key.origin += (segment.address - start) as u64;
        Ok(Registration { shift, ..registration })
    }
}

#[test]
fn the_spare_rail_follows_the_near_one() {
    assert_eq!(nearest_first(4, 0b0100), [2, 3, 0, 1]);
    assert_eq!(nearest_first(4, 0b1010), [1, 3, 2, 0]);
}
