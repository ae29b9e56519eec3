//! The owner's side: a thread that exports a chunk only when a peer requests it.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::SOCKET;
use super::initiator::RemoteInitiator;
use crate::device::{Chunk, Device, DeviceError, Share};
use crate::rail::{RailAttributes, host};
use crate::sys::blocking::BlockingPool;
use crate::sys::files::Unlink;
use crate::sys::local_socket::{self, Connection};
use crate::sys::sync::lock;
use crate::sys::{logging, process};
use crate::wire::sharing::{self, ChunkReply, ChunkRequest, HandleKind, Hello};

/// The polling interval for conditions that no descriptor signals.
const RETRY: Duration = Duration::from_millis(100);

struct Exportable {
    device: Device,
    address: usize,
    /// One chunk for each segment.
    chunks: Vec<Chunk>,
    is_read_only: bool,
}

/// The latest export's descriptor, kept open during a burst: a CUDA export takes 1.1 ms if no other
/// is open, and otherwise 0.04 ms. It keeps the memory allocated, so it is closed with its region.
struct LastExport {
    region: u64,
    made_at: Instant,
    _descriptor: OwnedFd,
}

struct Listening {
    listener: OwnedFd,
    /// An eventfd that stops the thread.
    stop: OwnedFd,
}

pub(crate) struct Exporter {
    secret: u64,
    path: Option<std::path::PathBuf>,
    /// Opened for the first region.
    listening: OnceLock<Option<Arc<Listening>>>,
    /// Locked during an export, so that the memory cannot be deregistered meanwhile.
    regions: Mutex<FxHashMap<u64, Exportable>>,
    /// Set only while `regions` is held.
    last_export: Mutex<Option<LastExport>>,
    initiators: Mutex<Vec<Arc<RemoteInitiator>>>,
    is_closed: AtomicBool,
}

/// A connection, and its importer once the `Hello` has arrived.
struct Client(Connection, Option<Arc<RemoteInitiator>>);

impl Exporter {
    pub fn new(rails: &[RailAttributes], secret: u64) -> Arc<Self> {
        let path = host::file_beside(rails.iter().map(|rail| &rail.address), SOCKET);
        let (listening, regions, last_export, initiators, is_closed) = Default::default();
        Arc::new(Self { secret, path, listening, regions, last_export, initiators, is_closed })
    }

    /// Starts listening. Returns whether peers can request GPU memory.
    pub fn open(self: &Arc<Self>, blocking_pool: &BlockingPool) -> bool {
        let Some(path) = &self.path else { return false };
        let open = || -> io::Result<_> {
            let file = Unlink(path.clone());
            let stop = rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC)?;
            let listening = Arc::new(Listening { listener: local_socket::listen(path)?, stop });
            let (exporter, for_thread) = (self.clone(), listening.clone());
            blocking_pool.spawn(move || exporter.serve(&for_thread, file)).map(|_| listening)
        };
        let warn = |error: &io::Error| {
            logging::warn!(
                "peers on this host cannot map our GPU memory, which is slower: cannot listen at {}: \
                 {error}",
                path.display()
            );
        };
        self.listening.get_or_init(|| open().inspect_err(warn).ok()).is_some()
    }

    /// # Safety
    ///
    /// The chunks stay allocated until the region has been withdrawn, or the exporter closed.
    pub unsafe fn offer(
        &self,
        region: u64,
        device: &Device,
        address: usize,
        chunks: Vec<Chunk>,
        is_read_only: bool,
    ) {
        lock(&self.regions)
            .insert(region, Exportable { device: device.clone(), address, chunks, is_read_only });
    }

    /// Revokes the region, and returns once no peer's GPU accesses it any more.
    pub fn withdraw(&self, region: u64) {
        if lock(&self.regions).remove(&region).is_some() {
            lock(&self.last_export).take_if(|export| export.region == region);
            let initiators = lock(&self.initiators).clone();
            let revoked: Vec<_> = initiators
                .iter()
                .filter_map(|initiator| Some((initiator, initiator.revoke(region)?)))
                .collect();
            revoked.into_iter().for_each(|(initiator, revocation)| initiator.wait_for(revocation));
        }
    }

    /// Revokes every region, as `withdraw` does, and stops the thread.
    pub fn close(&self) {
        self.is_closed.store(true, SeqCst);
        // No export is under way after this.
        drop(lock(&self.regions));
        lock(&self.last_export).take();
        let initiators = lock(&self.initiators).clone();
        let revoked: Vec<_> =
            initiators.iter().map(|initiator| (initiator, initiator.revoke_all())).collect();
        revoked.into_iter().for_each(|(initiator, revocation)| initiator.wait_for(revocation));
        if let Some(listening) = self.listening.get_or_init(|| None) {
            let _ = rustix::io::write(&listening.stop, &1u64.to_ne_bytes());
        }
    }

    fn serve(&self, listening: &Listening, _file: Unlink) {
        let (mut clients, mut is_full) = (Vec::<Client>::new(), false);
        loop {
            // Without a descriptor to spare, the listener would stay readable.
            let listener = if is_full { &listening.stop } else { &listening.listener };
            let mut watched = vec![listening.stop.as_fd(), listener.as_fd()];
            for Client(Connection { socket, process }, _) in &clients {
                watched
                    .extend([socket.as_fd(), process.as_ref().unwrap_or(&listening.stop).as_fd()]);
            }
            let mut last_export = lock(&self.last_export);
            last_export.take_if(|export| export.made_at.elapsed() >= RETRY);
            let keeps_export = last_export.is_some();
            drop(last_export);
            let mut initiators = lock(&self.initiators);
            initiators.retain(|initiator| !initiator.has_gone());
            let is_due = is_full
                || keeps_export
                || initiators.iter().any(|initiator| initiator.disconnected_at.get().is_some());
            drop(initiators);
            let ready = local_socket::ready(&watched, if is_due { RETRY } else { Duration::MAX });
            if ready[0] {
                return;
            }
            let mut readiness = ready[2..].chunks(2);
            clients.retain_mut(|client| {
                let goes_on = match readiness.next() {
                    Some([_, true]) => false,
                    Some([true, _]) => self.handle_request(client).is_ok(),
                    _ => true,
                };
                if let Some(initiator) = client.1.as_ref().filter(|_| !goes_on) {
                    initiator.disconnected_at.get_or_init(Instant::now);
                }
                goes_on
            });
            let accepted = ready[1].then(|| Connection::accept(&listening.listener));
            is_full = matches!(accepted, Some(Err(_)));
            clients
                .extend(accepted.and_then(Result::ok).map(|connection| Client(connection, None)));
        }
    }

    fn handle_request(&self, Client(connection, initiator): &mut Client) -> io::Result<()> {
        let mut record = [0; sharing::MAX_BYTES];
        let (len, descriptors) = connection.receive(&mut record)?;
        let Some(initiator) = initiator else {
            let hello: Hello = sharing::decode(&record[..len]).map_err(io::Error::other)?;
            let descriptors = descriptors.try_into().ok().filter(|_| hello.secret == self.secret);
            let descriptors = descriptors.ok_or(ErrorKind::PermissionDenied)?;
            let new =
                Arc::new(RemoteInitiator::new(descriptors, hello.process == process::unique_id())?);
            lock(&self.initiators).push(initiator.insert(new).clone());
            return Ok(());
        };
        let ask = sharing::decode(&record[..len]).map_err(io::Error::other)?;
        let (answer, descriptor) = self.answer(&ask, initiator).unwrap_or_else(|error| {
            let is_permanent = !matches!(error, DeviceError::OutOfMemory { .. });
            (ChunkReply::Refused { reason: error.to_string(), is_permanent }, None)
        });
        // An importer notices a failed send by itself. Its launches still have to be waited for.
        let descriptor = descriptor.as_ref().map(AsFd::as_fd);
        let _ = connection.send(&sharing::encode(&answer), descriptor.as_slice());
        Ok(())
    }

    fn answer(
        &self,
        ask: &ChunkRequest,
        initiator: &RemoteInitiator,
    ) -> Result<(ChunkReply, Option<OwnedFd>), DeviceError> {
        let regions = lock(&self.regions);
        let region = regions.get(&ask.region).filter(|_| !self.is_closed.load(SeqCst));
        let Some((Exportable { device, address, is_read_only, .. }, chunk)) =
            region.and_then(|region| Some((region, region.chunks.get(ask.segment as usize)?)))
        else {
            return Ok((ChunkReply::NoSuchRegion, None));
        };
        if device.runtime().to_string() != ask.runtime {
            return Err(DeviceError::invalid(format!("it is memory of {}", device.runtime())));
        }
        // Another GPU needs an access grant for VMM memory, which only the application may give.
        let is_addressable =
            initiator.is_this_process && (!chunk.vmm || device.pci_bus_id() == ask.gpu);
        let is_wanted = !is_addressable && (ask.lacks_chunk || !initiator.has_exported(chunk.base));
        let share = is_wanted.then(|| device.share(chunk, ask.avoids_handle)).transpose()?;
        let (form, descriptor) = match share {
            None if is_addressable => (HandleKind::Address(chunk.base as u64), None),
            None => (HandleKind::SentBefore, None),
            Some(Share::Ipc(handle)) => (HandleKind::Ipc(handle.into()), None),
            Some(Share::Fabric(handle)) => (HandleKind::Fabric(handle.into()), None),
            Some(Share::DmaBuf(dmabuf)) => {
                (HandleKind::DmaBuf { offset: dmabuf.offset }, Some(dmabuf.fd))
            }
            Some(Share::Descriptor(descriptor)) => (HandleKind::Descriptor, Some(descriptor)),
        };
        if let Some(Ok(_descriptor)) = descriptor.as_ref().map(OwnedFd::try_clone) {
            let export = LastExport { region: ask.region, made_at: Instant::now(), _descriptor };
            *lock(&self.last_export) = Some(export);
        }
        let answer = ChunkReply::Chunk {
            id: initiator.record_export(ask.region, chunk.base),
            len: chunk.len as u64,
            offset: address.saturating_sub(chunk.base) as u64,
            gpu: device.pci_bus_id().into(),
            form,
            is_read_only: *is_read_only,
        };
        Ok((answer, descriptor))
    }
}
