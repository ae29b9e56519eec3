//! A domain (one NIC) and its address vector.

use std::ptr;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use super::handle::{FabricError, Handle, Result, check, control_path};
use super::info::Info;
use super::inherited_monitor;
use super::profile::Profile;
use crate::sys::libfabric::*;
use crate::sys::sync::lock;

pub(crate) struct Domain {
    pub(super) handle: Handle<fid_domain>,
    pub(super) fabric: Handle<fid_fabric>,
    pub info: Info,
    pub profile: &'static Profile,
}

impl Domain {
    pub fn open(info: Info) -> Result<Arc<Self>> {
        let (raw, none) = (info.raw(), ptr::null_mut());
        let profile = Profile::of(&info.provider());
        // SAFETY: the description came from `fi_getinfo`, and the fabric outlives the domain.
        unsafe {
            let mut attributes = Padded::<fi_fabric_attr>::default();
            attributes.record = (*raw).fabric_attr.read();
            if let Some(name) = profile.fabric_name {
                attributes.record.name = name.as_ptr().cast_mut();
            }
            let fabric = Handle::open("fi_fabric", |out| {
                (info.library.fabric)(&mut attributes.record, out, none) as isize
            })?;
            let parent = fabric.raw();
            let open = || {
                Handle::open("fi_domain", |out| {
                    call!((*parent).ops, domain(parent, raw, out, none))
                })
            };
            let may_cache = profile.exports_allocations || profile.caches_keys;
            match if may_cache { inherited_monitor::guarding(open) } else { open() } {
                Ok(handle) => Ok(Arc::new(Self { handle, fabric, info, profile })),
                Err(error) => {
                    fabric.abandon();
                    Err(error)
                }
            }
        }
    }

    /// `fi_trywait`: whether the queue's descriptor will signal its next event.
    pub(super) fn try_wait<T>(&self, queue: &Handle<T>) -> bool {
        let (fabric, mut queue) = (self.fabric.raw(), queue.fid());
        // SAFETY: both are open.
        unsafe { call!((*fabric).ops, trywait(fabric, &mut queue, 1)) == 0 }
    }
}

/// The longest endpoint name of any provider.
pub(super) const MAX_NAME: usize = 256;

/// Zero-pads a peer's endpoint name, so that a provider cannot read past it in any format.
pub(super) fn padded(name: &[u8]) -> Result<[u8; MAX_NAME + 1]> {
    let mut padded = [0; MAX_NAME + 1];
    let room = padded[..MAX_NAME].get_mut(..name.len());
    room.ok_or(FabricError { call: "reading an address", code: libc::ENAMETOOLONG })?
        .copy_from_slice(name);
    Ok(padded)
}

/// Reference-counts its addresses, since providers disagree on what inserting one twice does.
pub(crate) struct AddressVector {
    pub(super) handle: Handle<fid_av>,
    entries: Mutex<FxHashMap<Vec<u8>, (fi_addr_t, usize)>>,
    _domain: Arc<Domain>,
}

impl AddressVector {
    pub fn open(domain: &Arc<Domain>) -> Result<Arc<Self>> {
        let mut attributes = Padded::<fi_av_attr>::default();
        attributes.record.type_ = domain.info.domain_attr().av_type;
        let parent = domain.handle.raw();
        // SAFETY: the domain is open, and we keep it so.
        let handle = unsafe {
            Handle::open("fi_av_open", |out| {
                call!((*parent).ops, av_open(parent, &mut attributes.record, out, ptr::null_mut()))
            })?
        };
        Ok(Arc::new(Self { handle, entries: Mutex::default(), _domain: domain.clone() }))
    }

    pub fn insert(&self, name: &[u8]) -> Result<fi_addr_t> {
        let mut entries = lock(&self.entries);
        if let Some((address, users)) = entries.get_mut(name) {
            *users += 1;
            return Ok(*address);
        }
        let (av, padded, mut address) = (self.handle.raw(), padded(name)?, 0);
        // SAFETY: one name, padded to the longest there is, gives one address.
        let status = control_path(|| unsafe {
            call!(
                (*av).ops,
                insert(av, padded.as_ptr().cast(), 1, &mut address, 0, ptr::null_mut())
            )
        });
        if check("fi_av_insert", status)? != 1 {
            return Err(FabricError { call: "fi_av_insert", code: libc::EADDRNOTAVAIL });
        }
        entries.insert(name.to_vec(), (address, 1));
        Ok(address)
    }

    /// Undoes one `insert`. No operation of that user may be in flight.
    pub fn remove(&self, name: &[u8]) {
        let mut entries = lock(&self.entries);
        let Some((address, users)) = entries.get_mut(name) else { return };
        *users -= 1;
        if *users == 0 {
            let av = self.handle.raw();
            // SAFETY: the address is in the vector.
            control_path(|| unsafe { call!((*av).ops, remove(av, address, 1, 0)) });
            entries.remove(name);
        }
    }
}
