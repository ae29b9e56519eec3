//! One rail's registrations: which range each covers, which regions share it, and what it costs.

use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use crate::device::{Chunk, Device, DmaBuf, Runtime};
use crate::fabric::{Access, MemoryRange, NIC_IS_FULL, Profile, startup};
use crate::rail::{Registrar, Registration};
use crate::sys::sync::lock;

/// The part of a region that one registration covers.
#[derive(Clone, Copy)]
pub(super) struct Segment {
    pub address: usize,
    pub len: usize,
    /// The allocation or VMM mapping that the segment lies in.
    pub chunk: Chunk,
    /// The wrapping offset from the segment's addresses to those that the rails are given.
    pub shift: usize,
    pub access: Access,
    /// All the segment's pages are writable. Otherwise a NIC can pin it only for reading.
    pub is_writable: bool,
    /// Where rkeys can change, the segment shares one registration of its whole chunk with others
    /// there.
    pub is_shared: bool,
}

impl Segment {
    /// The part of the range that lies in `chunk`.
    pub fn within(chunk: Chunk, address: usize, len: usize) -> Self {
        let (start, end) = (chunk.base.max(address), (chunk.base + chunk.len).min(address + len));
        Self {
            address: start,
            len: end - start,
            chunk,
            shift: 0,
            access: Access::Full,
            is_writable: true,
            is_shared: false,
        }
    }
}

/// A chunk, and the shift and the access with which it is registered.
type ChunkKey = (usize, usize, usize, Access);

struct Shared {
    chunk: ChunkKey,
    registration: Registration,
    users: usize,
    /// A read through the NIC has returned the right bytes for this registration.
    is_checked: bool,
}

#[derive(Default)]
struct SharedTable {
    handles: FxHashMap<ChunkKey, usize>,
    by_handle: FxHashMap<usize, Shared>,
}

pub(super) struct Registrations {
    pub registrar: Arc<dyn Registrar>,
    profile: &'static Profile,
    shared: Mutex<SharedTable>,
}

impl Registrations {
    pub fn new(registrar: Arc<dyn Registrar>, profile: &'static Profile) -> Self {
        Self { registrar, profile, shared: Mutex::default() }
    }

    /// `is_spare` if another NIC has taken the memory already.
    ///
    /// # Safety
    ///
    /// The segment's chunk stays mapped until it has been removed, and peers may change it until then.
    pub unsafe fn add(
        &self,
        segment: &Segment,
        device: Option<&Device>,
        is_spare: bool,
    ) -> Result<Registration, String> {
        let counted = |segment: &Segment| {
            let entries = self.registrar.list_entries();
            if entries.is_some_and(|entries| !entries.take(is_spare)) {
                return Err(NIC_IS_FULL.into());
            }
            // SAFETY: the caller's promise.
            unsafe { self.register(segment, device) }.inspect_err(|_| self.give_entry())
        };
        if !(segment.is_shared && self.profile.changes_keys) {
            return counted(segment);
        }
        let Segment { chunk: Chunk { base, len, .. }, shift, access, .. } = *segment;
        let (table, chunk) = (&mut *lock(&self.shared), (base, len, shift, access));
        let known = table.handles.get(&chunk).and_then(|handle| table.by_handle.get_mut(handle));
        let mut registration = match known {
            Some(shared) => {
                shared.users += 1;
                shared.registration
            }
            None => {
                let registration = counted(&Segment { address: base, len, ..*segment })?;
                let shared = Shared { chunk, registration, users: 1, is_checked: false };
                table.handles.insert(chunk, registration.handle);
                table.by_handle.insert(registration.handle, shared);
                registration
            }
        };
        registration.key.origin += (segment.address - base) as u64;
        Ok(registration)
    }

    /// Undoes one `add`.
    pub fn remove(&self, handle: usize) {
        let mut table = lock(&self.shared);
        if let Some(Shared { chunk, users, .. }) = table.by_handle.get_mut(&handle) {
            *users -= 1;
            if *users > 0 {
                return;
            }
            let chunk = *chunk;
            table.handles.remove(&chunk);
            table.by_handle.remove(&handle);
        }
        drop(table);
        self.registrar.deregister(handle);
        self.give_entry();
    }

    fn give_entry(&self) {
        self.registrar.list_entries().inspect(|entries| entries.give());
    }

    /// Runs `check` on a registration, unless it is shared and has passed before.
    pub fn check(
        &self,
        handle: usize,
        check: impl FnOnce() -> Result<(), String>,
    ) -> Result<(), String> {
        if lock(&self.shared).by_handle.get(&handle).is_some_and(|shared| shared.is_checked) {
            return Ok(());
        }
        check()?;
        lock(&self.shared).by_handle.entry(handle).and_modify(|shared| shared.is_checked = true);
        Ok(())
    }

    /// Registers the segment alone, and counts no list entry for it.
    ///
    /// # Safety
    ///
    /// As for `add`.
    pub unsafe fn register(
        &self,
        segment: &Segment,
        device: Option<&Device>,
    ) -> Result<Registration, String> {
        let (profile, Segment { chunk, shift, access, .. }) = (self.profile, *segment);
        // The kernel's copy checks each page, so it can still write the writable ones.
        let access =
            if segment.is_writable || profile.software { access } else { Access::ReadOnly };
        // With its cache off, which cannot be detected, cxi pairs an allocation's dma-buf with the
        // allocation's start, whatever address it is given. For a VMM chunk it always does.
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
        let range = MemoryRange { address, len, device, dmabuf: dmabuf.as_ref(), access };
        // SAFETY: the caller's promise, and what precedes the range in its chunk is mapped too.
        let mut registration = unsafe { self.registrar.register(range) }?;
        registration.key.origin += (segment.address - start) as u64;
        Ok(Registration { shift, ..registration })
    }
}
