//! Asks an exporter for chunks and maps them, each once however many regions lie in it.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;

use super::link::{MapError, Mapping, Opened, SegmentOnGpu};
use crate::device::{Device, DeviceError, DmaBuf, Import, Share};
use crate::sys::local_socket::Connection;
use crate::wire::sharing::{self, ChunkReply, ChunkRequest, HandleKind};

pub(super) struct Opener<'a> {
    connection: &'a Connection,
    /// By the exporter's chunk id, our GPU, and whether the import is read-only.
    imports: FxHashMap<(u64, Device, bool), Weak<Import>>,
    /// Importing one of the exporter's IPC handles has failed.
    avoids_handles: bool,
}

impl<'a> Opener<'a> {
    pub fn new(connection: &'a Connection) -> Self {
        Self { connection, imports: FxHashMap::default(), avoids_handles: false }
    }

    pub fn open(&mut self, region: u64, place: &SegmentOnGpu) -> Result<Opened, MapError> {
        self.try_open(region, place, false)
    }

    fn try_open(
        &mut self,
        region: u64,
        place: &SegmentOnGpu,
        lacks_chunk: bool,
    ) -> Result<Opened, MapError> {
        let (device, (answer, descriptor)) = (&place.1, self.ask(region, place, lacks_chunk)?);
        let (id, len, offset, gpu, form, is_read_only) = match answer {
            ChunkReply::Chunk { id, len, offset, gpu, form, is_read_only } => {
                (id, len, offset as usize, gpu, form, is_read_only)
            }
            ChunkReply::NoSuchRegion => return Err(MapError::NoSuchRegion),
            ChunkReply::Refused { reason, is_permanent } => {
                let reason = format!("it cannot export it: {reason}");
                return Err(MapError::Declined { reason, is_permanent });
            }
        };
        let known = |is_read_only| self.imports.get(&(id, device.clone(), is_read_only))?.upgrade();
        let import = match known(is_read_only).or_else(|| known(false)) {
            Some(import) => import,
            None if matches!(form, HandleKind::SentBefore) && !lacks_chunk => {
                return self.try_open(region, place, true);
            }
            None => {
                let owner = reachable_owner(device, &gpu)?;
                if let HandleKind::Address(base) = form {
                    owner.map(|owner| device.enable_peer_access(&owner)).transpose()?;
                    let address = (base as usize).wrapping_add(offset);
                    return Ok((Mapping { address, needs_kernel: false, is_read_only }, None));
                }
                let share = share_of(form, descriptor)?;
                match device.import(&share, len as usize, is_read_only) {
                    Ok(import) => self.remember(id, device, import),
                    Err(_) if matches!(share, Share::Ipc(_)) && !self.avoids_handles => {
                        self.avoids_handles = true;
                        return self.try_open(region, place, true);
                    }
                    Err(error) => return Err(error.into()),
                }
            }
        };
        let address = import.address.wrapping_add(offset);
        Ok((Mapping { address, needs_kernel: import.needs_kernel(), is_read_only }, Some(import)))
    }

    fn ask(
        &self,
        region: u64,
        (segment, device): &SegmentOnGpu,
        lacks_chunk: bool,
    ) -> io::Result<(ChunkReply, Option<OwnedFd>)> {
        let ask = ChunkRequest {
            region,
            segment: *segment,
            runtime: device.runtime().to_string(),
            gpu: device.pci_bus_id().into(),
            avoids_handle: self.avoids_handles,
            lacks_chunk,
        };
        self.connection.send(&sharing::encode(&ask), &[])?;
        let mut record = [0; sharing::MAX_BYTES];
        let (len, mut descriptors) = self.connection.receive(&mut record)?;
        Ok((sharing::decode(&record[..len]).map_err(io::Error::other)?, descriptors.pop()))
    }

    fn remember(&mut self, id: u64, device: &Device, import: Import) -> Arc<Import> {
        if self.imports.len() == self.imports.capacity() {
            self.imports.retain(|_, import| import.strong_count() > 0);
            self.imports.reserve(self.imports.len());
        }
        let import = Arc::new(import);
        self.imports.insert((id, device.clone(), import.is_read_only), Arc::downgrade(&import));
        import
    }
}

/// The other GPU that owns the memory, unless it is hidden from this process. In that case only an
/// attempt to map shows whether it is reachable.
fn reachable_owner(device: &Device, pci_bus_id: &str) -> Result<Option<Device>, DeviceError> {
    if device.pci_bus_id() == pci_bus_id {
        return Ok(None);
    }
    let mut visible = Device::all_of(device.runtime())?.into_iter();
    match visible.find(|other| other.pci_bus_id() == pci_bus_id) {
        Some(owner) if !device.can_reach(&owner)? => {
            Err(DeviceError::invalid(format!("no link leads from {device} to {owner}")))
        }
        owner => Ok(owner),
    }
}

fn share_of(form: HandleKind, descriptor: Option<OwnedFd>) -> io::Result<Share> {
    let share = match (form, descriptor) {
        (HandleKind::Ipc(handle), _) => handle.try_into().ok().map(Share::Ipc),
        (HandleKind::Fabric(handle), _) => handle.try_into().ok().map(Share::Fabric),
        (HandleKind::DmaBuf { offset }, Some(fd)) => Some(Share::DmaBuf(DmaBuf { fd, offset })),
        (HandleKind::Descriptor, Some(fd)) => Some(Share::Descriptor(fd)),
        _ => None,
    };
    share.ok_or(io::ErrorKind::InvalidData.into())
}
