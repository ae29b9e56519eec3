//! Registration: finds out what memory is, cuts it into segments, and offers those to each rail.

use std::fmt;
use std::sync::Arc;

use super::core::Core;
use super::exit;
use crate::bits;
use crate::device::{Chunk, Device, DmaBuf};
use crate::error::{Error, Result};
use crate::fabric::{Exposure, cxi};
use crate::rail::{Registration, Role, Traits};
use crate::route::LocalRegion;
use crate::settings::GpuPath;
use crate::sys::process;
use crate::wire::RegionKind;

/// How a region's bytes reach the network.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Path {
    /// The provider reads and writes the memory itself.
    Direct,
    /// Direct for peers on this host. The others are out of reach, since staging is forbidden.
    DirectOnThisHost,
    /// Through pinned host buffers.
    Staged,
}

impl fmt::Display for Path {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(match self {
            Self::Direct => "direct",
            Self::DirectOnThisHost => "direct on this host",
            Self::Staged => "staged",
        })
    }
}

/// The part of a region that one registration covers.
struct Segment {
    address: usize,
    len: usize,
    /// The allocation or VMM mapping that it lies in.
    chunk: Chunk,
}

/// Cuts the range at the edges of `chunks`, and into parts of at most `limit` bytes.
fn segments(address: usize, len: usize, chunks: &[Chunk], limit: usize) -> Vec<Segment> {
    let cut = |&chunk: &Chunk| {
        let (start, end) = (chunk.base.max(address), (chunk.base + chunk.len).min(address + len));
        (start..end).step_by(limit).map(move |address| Segment {
            address,
            len: limit.min(end - address),
            chunk,
        })
    };
    chunks.iter().flat_map(cut).collect()
}

/// A rail, and why it did not take a region.
type Declined<'a> = (&'a Traits, String);

/// The near rails, and then the others in a ring, so that each NIC is the spare of another.
fn nearest_first(rails: usize, near: u64) -> Vec<usize> {
    let first = bits::members(near).next().unwrap_or(0);
    let mut order: Vec<_> = (0..rails).collect();
    order.sort_by_key(|&rail| (!bits::has(near, rail), rail < first));
    order
}

impl Core {
    /// # Safety
    ///
    /// The range stays mapped until it has been withdrawn, and peers may change it until then.
    pub(super) unsafe fn register(
        &self,
        address: usize,
        len: usize,
        device: Option<Device>,
    ) -> Result<(Arc<LocalRegion>, Path)> {
        if len == 0 || address == 0 || address.checked_add(len).is_none_or(|end| end >= 1 << 62) {
            return Err(Error::InvalidArgument(format!(
                "{len} bytes at {address:#x} are no range that can be registered"
            )));
        }
        let (chunks, kind) = match &device {
            Some(device) => (
                device.chunks(address, len)?,
                RegionKind::Gpu { may_stage: self.settings.gpu_path != GpuPath::Direct },
            ),
            None if process::is_mapped(address, len) => {
                (vec![Chunk { base: address, len, vmm: false }], RegionKind::Host)
            }
            None => {
                return Err(Error::InvalidArgument(format!(
                    "not all of the {len} bytes at {address:#x} are mapped"
                )));
            }
        };
        self.crew.with_control(|_| ())?;
        if let Some(device) = &device {
            if self.settings.gpu_path != GpuPath::Direct {
                self.equip_for(device)?;
            }
            exit::close_before_gpu_runtime();
        }
        let from_base = device.as_ref().is_some_and(|device| self.misplaces_inner_ranges(device));
        let is_whole = from_base || chunks.iter().any(|chunk| chunk.vmm);
        let limit = self
            .rails
            .iter()
            .map(|rail| rail.profile.registration_bytes)
            .filter(|_| !is_whole)
            .min()
            .unwrap_or(usize::MAX);
        let segments = segments(address, len, &chunks, limit);

        let near = self.locality.rails_near(address, device.as_ref());
        // SAFETY: the caller's promise.
        let (taken, refusals) = unsafe { self.offer(&segments, device.as_ref(), near, from_base) };
        let seams = segments
            .iter()
            .map(|segment| (segment.address + segment.len - address) as u64)
            .collect();
        let region = Arc::new(
            LocalRegion::new(address, kind, seams, near, device).with_registrations(&taken),
        );
        match self.judge(&region, &refusals) {
            Ok(path) => self
                .crew
                .with_control(|control| control.add_region(&region))
                .map(|()| (region, path)),
            Err(error) => {
                self.withdraw(&region);
                Err(error)
            }
        }
    }

    fn misplaces_inner_ranges(&self, device: &Device) -> bool {
        let harm = cxi::harmful_settings(device.runtime(), &cxi::environment)
            .filter(|_| self.rails.iter().any(|rail| rail.profile.exports_allocations));
        if let Some((setting, dmabuf)) = harm {
            self.warn_once(format!(
                "with {setting} as it is, cxi moves the wrong bytes for pointers inside an \
                 allocation, so GPU memory is registered from its allocation's start; unset it, or \
                 set {dmabuf}=0"
            ));
        }
        harm.is_some()
    }

    /// Offers the segments to the rails that could take them, nearest first.
    ///
    /// # Safety
    ///
    /// As for `register`.
    unsafe fn offer(
        &self,
        segments: &[Segment],
        device: Option<&Device>,
        near: u64,
        from_base: bool,
    ) -> (Vec<(usize, Vec<Registration>)>, Vec<Declined<'_>>) {
        let has_network = self.rails.iter().any(|rail| rail.role.is_network());
        let is_wanted = |rail: &Traits| match self.settings.gpu_path {
            GpuPath::Staged => false,
            // shm copies through small buffers of its own, at a tenth of our staging's rate. So it
            // is used only when it, or a direct path, is asked for.
            GpuPath::Auto => rail.role != Role::HostGpu || !has_network,
            GpuPath::Direct => true,
        };
        // A region of many parts must leave room on the NICs that serve the node's other processes.
        let mut nics = 0;
        let (mut taken, mut refusals) = (Vec::new(), Vec::new());
        for index in nearest_first(self.rails.len(), near) {
            let rail = &self.rails[index];
            if device.is_some() && !(rail.takes_gpu && is_wanted(rail)) {
                continue;
            }
            if nics >= (rail.profile.registrations_per_region / segments.len()).max(1) {
                self.warn_once(format!(
                    "a region of {} VMM chunks is registered only on its nearest NICs, which \
                     limits failover; use larger chunks",
                    segments.len()
                ));
                continue;
            }
            // SAFETY: the caller's promise.
            match unsafe { self.register_on(index, segments, device, from_base) } {
                Ok(registrations) => {
                    nics += usize::from(rail.role.is_network());
                    taken.push((index, registrations));
                }
                Err(reason) => refusals.push((rail, reason)),
            }
        }
        taken.sort_by_key(|(index, _)| *index);
        (taken, refusals)
    }

    /// Registers every segment, or none.
    unsafe fn register_on(
        &self,
        rail: usize,
        segments: &[Segment],
        device: Option<&Device>,
        from_base: bool,
    ) -> Result<Vec<Registration>, String> {
        // shm would accept it, and crash in the first copy.
        if let Some(device) = device.filter(|_| self.rails[rail].role == Role::HostGpu)
            && !segments.iter().all(|segment| device.is_known_to_libfabric(&segment.chunk))
        {
            return Err("this ROCm's ROCr does not know VMM memory, as that of ROCm 7 does".into());
        }
        let mut done: Vec<Registration> = Vec::new();
        for segment in segments {
            // cxi pairs a VMM mapping's dma-buf with its start, whatever the address that it is given.
            let from_base =
                self.rails[rail].profile.exports_allocations && (from_base || segment.chunk.vmm);
            let address = if from_base { segment.chunk.base } else { segment.address };
            let export = device
                .filter(|_| self.rails[rail].profile.takes_dmabuf)
                .and_then(|device| device.export_dmabuf(&segment.chunk).ok().flatten());
            let dmabuf = export.map(|export| DmaBuf {
                offset: export.offset + (address - segment.chunk.base) as u64,
                ..export
            });
            let range = Exposure {
                address,
                len: segment.address + segment.len - address,
                device,
                dmabuf: dmabuf.as_ref(),
                remote: true,
            };
            // SAFETY: the caller's promise, and what precedes the range in its chunk is mapped too.
            match unsafe { self.registrars[rail].register(range) } {
                Ok(mut registration) => {
                    registration.key.origin += (segment.address - address) as u64;
                    done.push(registration);
                }
                Err(reason) => {
                    done.iter().for_each(|done| self.registrars[rail].deregister(done.handle));
                    return Err(if done.is_empty() {
                        reason
                    } else {
                        format!("after {} of {} parts, {reason}", done.len(), segments.len())
                    });
                }
            }
        }
        Ok(done)
    }

    /// Names the region's path, and reports whatever makes that slower than it could be.
    fn judge(&self, region: &LocalRegion, refusals: &[Declined]) -> Result<Path> {
        let is_on = |test: &dyn Fn(Role) -> bool| {
            bits::members(region.rails).any(|rail| test(self.rails[rail].role))
        };
        let network = self.rails.iter().find(|rail| rail.role.is_network());
        let path = match network {
            _ if is_on(&Role::is_network) => Path::Direct,
            _ if !is_on(&|_| true) => Path::Staged,
            Some(_) => Path::DirectOnThisHost,
            None => Path::Direct,
        };
        let refusal = |(rail, reason): &Declined| format!("{} refused it: {reason}", rail.name);
        if region.device.is_none() {
            if let Some((rail, reason)) =
                refusals.iter().find(|(rail, _)| rail.role.is_network() && path != Path::Direct)
            {
                return Err(Error::Fabric { nic: rail.name.clone(), reason: reason.clone() });
            }
        } else if path != Path::Direct && self.settings.gpu_path != GpuPath::Staged {
            let unable = network
                .filter(|rail| !rail.takes_gpu)
                .map(|rail| format!("{} takes no GPU memory", rail.address.provider));
            let reasons: Vec<_> = unable.into_iter().chain(refusals.first().map(refusal)).collect();
            let reason = if reasons.is_empty() {
                "this libfabric takes no GPU memory".into()
            } else {
                reasons.join(", and ")
            };
            let consequence = match (path, self.settings.gpu_path) {
                (Path::Staged, GpuPath::Direct) => return Err(Error::StagingForbidden(reason)),
                (Path::Staged, _) => "is staged through host buffers",
                _ => "can reach only peers on this host",
            };
            self.warn_once(format!("GPU memory {consequence}, since {reason}"));
            return Ok(path);
        }
        refusals.iter().for_each(|refused| {
            self.warn_once(format!(
                "some memory has to do without a rail, since {}",
                refusal(refused)
            ))
        });
        Ok(path)
    }

    /// Returns once nothing moves in the region any more.
    pub(super) fn withdraw(&self, region: &Arc<LocalRegion>) {
        if let Ok(mut withdrawal) = self.crew.with_control(|control| control.withdraw(region)) {
            self.crew.drive_until(|control| control.is_withdrawn(&mut withdrawal));
            region
                .registrations()
                .for_each(|(rail, handle)| self.registrars[rail].deregister(handle));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_spare_rail_follows_the_near_one() {
        assert_eq!(nearest_first(4, 0b0100), [2, 3, 0, 1]);
        assert_eq!(nearest_first(4, 0b1010), [1, 3, 2, 0]);
    }

    #[test]
    fn segments_end_at_chunk_edges_and_at_the_limit() {
        let chunks =
            [(100, 50), (150, 100), (250, 50)].map(|(base, len)| Chunk { base, len, vmm: false });
        let cut: Vec<_> = segments(120, 140, &chunks, 60)
            .iter()
            .map(|segment| (segment.address, segment.len))
            .collect();
        assert_eq!(cut, [(120, 30), (150, 60), (210, 40), (250, 10)]);
    }
}
