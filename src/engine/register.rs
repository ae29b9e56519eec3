//! Registration: finds out what kind of memory a range is, registers it on the rails, and gives its
//! path.

use std::fmt;
use std::sync::Arc;

use super::core::Core;
use super::exit;
use super::gpu_resources::Equipped;
use super::offer::{Declined, Offer};
use super::registrations::Segment;
use crate::device::{Alias, Chunk, Device};
use crate::error::{Error, Result};
use crate::fabric::{Access, NIC_IS_FULL, startup};
use crate::rail::Role;
use crate::request::LocalRegion;
use crate::settings::GpuPath;
use crate::sys::bits;
use crate::sys::maps::{self, Protection};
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
    /// Through host buffers.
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

/// The result of a registration. The aliases have to last until the region has been withdrawn.
pub(super) type NewRegion = (Arc<LocalRegion>, Path, Vec<Arc<Alias>>);

impl Core {
    /// `access` is `Full` or `ReadOnly`.
    ///
    /// # Safety
    ///
    /// The range stays mapped until it has been withdrawn, and peers may change it until then.
    pub(super) unsafe fn register(
        &self,
        address: usize,
        len: usize,
        device: Option<Device>,
        access: Access,
    ) -> Result<NewRegion> {
        if (address == 0 && len > 0) || address.checked_add(len).is_none_or(|end| end >= 1 << 62) {
            return Err(Error::InvalidArgument(format!(
                "{len} bytes at {address:#x} are no range that can be registered"
            )));
        }
        if len == 0 {
            let empty = LocalRegion::new(address, RegionKind::Host, Vec::new(), 0, None);
            let empty = Arc::new(empty.with_access(access));
            return self.progress.with_control(|_| (empty, Path::Direct, Vec::new()));
        }
        let chunks = match &device {
            Some(device) => device.chunks(address, len)?,
            None if process::is_mapped(address, len) => {
                vec![Chunk { base: address, len, vmm: false }]
            }
            None => {
                return Err(Error::InvalidArgument(format!(
                    "not all of the {len} bytes at {address:#x} are mapped"
                )));
            }
        };
        self.progress.with_control(|_| ())?;
        let near = self.locality.rails_near(address, device.as_ref());
        let protection =
            if device.is_some() { Protection::PLAIN } else { maps::protection(address, len) };
        let (kind, bounce_pools) = match &device {
            Some(device) => {
                let Equipped { maps, bounce_pools, .. } = self.equip_for(device, near)?;
                exit::close_before_gpu_runtime();
                let may_stage = self.settings.gpu_path != GpuPath::Direct;
                (RegionKind::Gpu { may_stage, may_map: maps }, bounce_pools)
            }
            None if protection.is_writable => (RegionKind::Host, Vec::new()),
            None => (RegionKind::WriteProtected, Vec::new()),
        };
        // A region that is most of its allocation gets rkeys of its own, which cover only the region.
        let is_shared = chunks.iter().any(|chunk| chunk.vmm || len <= chunk.len / 2);
        let segment = |&chunk| Segment {
            access,
            is_shared,
            is_writable: protection.is_writable,
            ..Segment::within(chunk, address, len)
        };
        let segments: Vec<_> = chunks.iter().map(segment).collect();
        let mut rails = self.candidates(device.is_some(), near);
        // A provider that copies with the CPU would crash on a bad page, or lose its place in a stream.
        let survives_bad_pages = |&rail: &usize| {
            self.rails[rail].role == Role::Host || self.rails[rail].profile.inline_bytes.is_some()
        };
        rails.retain(|rail| protection == Protection::PLAIN || survives_bad_pages(rail));
        let needs_route = chunks.iter().any(|chunk| chunk.vmm)
            && rails.iter().any(|&rail| self.rails[rail].profile.exports_allocations);
        // SAFETY: the caller's promise.
        let (Offer { mut taken, refusals }, aliases) = unsafe {
            match device.as_ref().filter(|_| needs_route) {
                Some(device) => self.offer_vmm(&segments, device, &rails),
                None => (self.offer(&segments, device.as_ref(), &rails), Vec::new()),
            }
        };
        taken.sort_by_key(|(rail, _)| *rail);
        let segment_bounds = segments
            .iter()
            .map(|segment| (segment.address + segment.len - address) as u64)
            .collect();
        let region = LocalRegion::new(address, kind, segment_bounds, near, device);
        let region = Arc::new(LocalRegion {
            protection,
            ..region.with_registrations(&taken).with_bounce_pools(bounce_pools).with_access(access)
        });
        if let Some(device) = region.device.as_ref().filter(|_| region.may_map()) {
            // SAFETY: the caller's promise.
            unsafe { self.exporter.offer(region.id, device, address, chunks, region.is_read_only) };
        }
        let added = self.classify_path(&region, &refusals).and_then(|path| {
            self.progress.with_control(|control| control.add_region(&region)).map(|()| path)
        });
        added.inspect_err(|_| self.withdraw(&region)).map(|path| (region, path, aliases))
    }

    /// Names the region's path, and reports whatever makes that slower than it could be.
    fn classify_path(&self, region: &LocalRegion, refusals: &[Declined]) -> Result<Path> {
        let is_on = |test: &dyn Fn(Role) -> bool| {
            bits::members(region.rails).any(|rail| test(self.rails[rail].role))
        };
        let network = self.rails.iter().find(|rail| rail.role.is_network());
        let path = match network {
            _ if is_on(&Role::is_network) => Path::Direct,
            _ if !is_on(&|_| true) && (region.may_stage() || !region.may_map()) => Path::Staged,
            Some(_) => Path::DirectOnThisHost,
            None => Path::Direct,
        };
        let refusal = |(rail, reason): &Declined| format!("{} refused it: {reason}", rail.name);
        let is_full = |(_, reason): &Declined| reason == NIC_IS_FULL;
        if path != Path::Direct && region.may_stage() && refusals.iter().any(is_full) {
            self.warnings.once(format!(
                "further memory is staged through host buffers on its way to other hosts, since \
                 {NIC_IS_FULL}"
            ));
            return Ok(Path::Staged);
        } else if region.protection != Protection::PLAIN && path != Path::Direct {
            let reason = refusals
                .first()
                .map_or("the provider would crash on a page that cannot be had".into(), refusal);
            self.warnings.once(format!(
                "memory that is mapped from a file, /dev/shm included, or has huge or protected pages \
                 reaches other hosts through host buffers, since {reason}"
            ));
            return Ok(Path::Staged);
        } else if region.device.is_none() {
            if let Some((rail, reason)) =
                refusals.iter().find(|(rail, _)| rail.role.is_network() && path != Path::Direct)
            {
                return Err(Error::Fabric { nic: rail.name.clone(), reason: reason.clone() });
            }
        } else if path != Path::Direct && self.settings.gpu_path != GpuPath::Staged {
            let unable = network
                .filter(|rail| !rail.takes_gpu)
                .map(|rail| format!("{} takes no GPU memory", rail.address.provider));
            let reasons: Vec<_> = unable
                .into_iter()
                .chain(refusals.first().map(refusal))
                .chain(self.rocr_mismatch.get_or_init(startup::rocr_mismatch).clone())
                .collect();
            let reason = if reasons.is_empty() {
                "this libfabric takes no GPU memory".into()
            } else {
                reasons.join(", and ")
            };
            let consequence = match (path, self.settings.gpu_path) {
                (Path::Staged, GpuPath::Direct) => return Err(Error::StagingForbidden(reason)),
                (Path::Staged, _) if region.may_map() => {
                    "is staged through host buffers, except between the GPUs of this host"
                }
                (Path::Staged, _) => "is staged through host buffers",
                _ => "can reach only peers on this host",
            };
            self.warnings.once(format!("GPU memory {consequence}, since {reason}"));
            return Ok(path);
        }
        for refused in refusals {
            self.warnings.once(match is_full(refused) {
                true => format!(
                    "further memory is on fewer NICs, which limits failover, since {NIC_IS_FULL}"
                ),
                false => {
                    format!("some memory has to do without a rail, since {}", refusal(refused))
                }
            });
        }
        Ok(path)
    }

    /// Returns once nothing moves in the region any more.
    pub(super) fn withdraw(&self, region: &Arc<LocalRegion>) {
        let Ok(mut deregistration) = self.progress.with_control(|control| control.withdraw(region))
        else {
            return;
        };
        self.progress.wait_for_control(|control| control.is_withdrawn(&mut deregistration));
        if region.may_map() {
            self.exporter.withdraw(region.id);
        }
        region.registrations().for_each(|(rail, handle)| self.registrations[rail].remove(handle));
    }
}
