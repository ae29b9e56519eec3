//! Offers memory to the rails, one segment at a time.

use super::core::Core;
use super::registrations::Segment;
use crate::device::Device;
use crate::fabric::NIC_IS_FULL;
use crate::rail::{RailAttributes, Registration, Role};
use crate::settings::GpuPath;
use crate::sys::bits;

/// A rail, and why it did not take a region.
pub(super) type Declined<'a> = (&'a RailAttributes, String);

#[derive(Default)]
pub(super) struct Offer<'a> {
    /// Each rail that registered the memory, nearest first, with a registration for each segment.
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
        let is_wanted = |rail: &RailAttributes| match self.settings.gpu_path {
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
        let mut offer = Offer::default();
        for &index in rails {
            let is_spare = offer.taken.iter().any(|&(rail, _)| self.rails[rail].role.is_network());
            // SAFETY: the caller's promise.
            match unsafe { self.register_on(index, segments, device, is_spare) } {
                Ok(registrations) => offer.taken.push((index, registrations)),
                Err(reason) => offer.refusals.push((&self.rails[index], reason)),
            }
        }
        offer
    }

    pub(super) fn take_back(&self, rail: usize, registrations: &[Registration]) {
        registrations.iter().for_each(|done| self.registrations[rail].remove(done.handle));
    }

    /// Registers every segment, or none.
    unsafe fn register_on(
        &self,
        rail: usize,
        segments: &[Segment],
        device: Option<&Device>,
        is_spare: bool,
    ) -> Result<Vec<Registration>, String> {
        let is_unknown = |segment: &Segment| {
            segment.shift == 0
                && device.is_some_and(|device| !device.is_known_to_libfabric(&segment.chunk))
        };
        // libfabric would mistake the segment for host memory, and shm would crash in the first copy.
        if !self.rails[rail].profile.takes_dmabuf && segments.iter().any(is_unknown) {
            return Err("ROCr takes VMM memory for the host's before ROCm 7.1".into());
        }
        let mut done: Vec<Registration> = Vec::new();
        for segment in segments {
            // SAFETY: the caller's promise.
            match unsafe { self.registrations[rail].add(segment, device, is_spare) } {
                Ok(registration) => done.push(registration),
                Err(reason) => {
                    self.take_back(rail, &done);
                    return Err(match done.len() {
                        _ if reason.ends_with(NIC_IS_FULL) => NIC_IS_FULL.into(),
                        0 => reason,
                        count => format!("after {count} of {} parts, {reason}", segments.len()),
                    });
                }
            }
        }
        Ok(done)
    }
}

#[test]
fn the_spare_rail_follows_the_near_one() {
    assert_eq!(nearest_first(4, 0b0100), [2, 3, 0, 1]);
    assert_eq!(nearest_first(4, 0b1010), [1, 3, 2, 0]);
}
