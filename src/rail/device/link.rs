//! Our mappings of one peer's GPU memory.
//!
//! Mapping and unmapping can each block on the model's streams, and receiving revocations must not.
//! So each of the three has a thread.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use rustix::pipe::PipeFlags;

use super::opener::Opener;
use super::pages::{FencePage, RevocationPage, wait_until};
use crate::device::{Device, DeviceError, Import, Ticket};
use crate::sys::blocking::BlockingPool;
use crate::sys::local_socket::Connection;
use crate::sys::process;
use crate::sys::sync::lock;
use crate::wire::sharing::{self, Hello};

/// Why memory is not mapped.
#[derive(Clone, Debug)]
pub(super) enum MapError {
    NoSuchRegion,
    /// The peer may have exited, which other rails detect too.
    NoAnswer,
    Declined {
        reason: String,
        is_permanent: bool,
    },
}

impl From<io::Error> for MapError {
    fn from(error: io::Error) -> Self {
        use ErrorKind::*;
        match error.kind() {
            NotFound | ConnectionRefused | ConnectionReset | BrokenPipe | UnexpectedEof => {
                Self::NoAnswer
            }
            kind => Self::Declined {
                reason: format!("cannot talk to its engine: {error}"),
                is_permanent: kind == PermissionDenied,
            },
        }
    }
}

impl From<DeviceError> for MapError {
    fn from(error: DeviceError) -> Self {
        let is_permanent = !matches!(error, DeviceError::OutOfMemory { .. });
        Self::Declined { reason: error.to_string(), is_permanent }
    }
}

/// Where one of our GPUs finds a segment of the peer's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Mapping {
    pub address: usize,
    pub needs_kernel: bool,
    /// The exporter allows only reads.
    pub is_read_only: bool,
}

pub(super) enum Lookup {
    Mapped(Mapping),
    /// The mapping has been requested.
    Pending,
    /// Reported once; the next lookup requests the mapping again.
    Failed(MapError),
}

/// A segment of a region, for one of our GPUs.
pub(super) type SegmentOnGpu = (u32, Device);
/// A mapping and its import. Within one process there is no import.
pub(super) type Opened = (Mapping, Option<Arc<Import>>);

/// Imports to drop, and the count of revocations that are complete after that.
type Unmapping = (Vec<Arc<Import>>, u64);

struct MappingTable {
    /// The mappings of each region. An entry is `None` while its request is pending.
    regions: FxHashMap<u64, FxHashMap<SegmentOnGpu, Option<Result<Opened, MapError>>>>,
    /// The region that the opener is requesting, unless it has been revoked since.
    in_progress: Option<u64>,
    requests: Sender<(u64, SegmentOnGpu)>,
    unmappings: Sender<Unmapping>,
}

pub(super) struct Link {
    /// A random id, unique to this link.
    id: u64,
    revocation_page: RevocationPage,
    fence_page: Arc<FencePage>,
    /// How many revocations have been applied to `table`.
    applied: AtomicU64,
    /// `None` once the link has ended, which stops the opener and unmapper threads.
    table: Mutex<Option<MappingTable>>,
    has_ended: AtomicBool,
    failure: OnceLock<MapError>,
    connection: OnceLock<Connection>,
    /// When the opener started its current request.
    busy_since: Mutex<Option<Instant>>,
}

fn imports_of(
    places: FxHashMap<SegmentOnGpu, Option<Result<Opened, MapError>>>,
) -> Vec<Arc<Import>> {
    places.into_values().filter_map(|opened| opened?.ok()?.1).collect()
}

impl Link {
    pub(super) fn start(
        path: PathBuf,
        secret: u64,
        fence_page: Arc<FencePage>,
        blocking_pool: &BlockingPool,
    ) -> io::Result<Arc<Self>> {
        let (revocation_page, revocation_file) = RevocationPage::create()?;
        let ((requests, to_open), (unmappings, to_unmap)) = (mpsc::channel(), mpsc::channel());
        let table = Mutex::new(Some(MappingTable {
            regions: FxHashMap::default(),
            in_progress: None,
            requests,
            unmappings,
        }));
        let (applied, has_ended, failure, connection, busy_since) = Default::default();
        let id = process::random();
        let link = Arc::new(Self {
            id,
            revocation_page,
            fence_page,
            applied,
            table,
            has_ended,
            failure,
            connection,
            busy_since,
        });
        let (unmapper, opener, more) = (link.clone(), link.clone(), blocking_pool.clone());
        let open = move || match opener.connect(path, secret, &revocation_file, &more) {
            Ok(connection) => opener.open_all(Opener::new(connection), &to_open),
            Err(error) => opener.end(Some(error.into())),
        };
        let started = blocking_pool
            .spawn(move || unmapper.unmap_all(&to_unmap))
            .and_then(|_| blocking_pool.spawn(open));
        started.inspect_err(|_| link.end(None)).map(|_| link)
    }

    /// Read this before a lookup: the mapping stays valid for as long as `claim` accepts the stamp.
    pub fn stamp(&self) -> (u64, u64) {
        (self.id, self.applied.load(SeqCst))
    }

    /// Whether the launch with `ticket` on `stream` may proceed. If so, the caller must launch it.
    #[must_use]
    pub fn claim(&self, stream: usize, ticket: Ticket, (id, applied): (u64, u64)) -> bool {
        id == self.id && self.revocation_page.claim(stream, ticket.0, applied)
    }

    pub fn look_up(&self, region: u64, segment: u32, device: &Device) -> Lookup {
        let mut table = lock(&self.table);
        let Some(MappingTable { regions, requests, .. }) = &mut *table else {
            return Lookup::Pending;
        };
        let (places, place) = (regions.entry(region).or_default(), (segment, device.clone()));
        match places.get(&place) {
            Some(Some(Ok((mapping, _)))) => return Lookup::Mapped(*mapping),
            Some(Some(Err(error))) => {
                let error = error.clone();
                places.remove(&place);
                if places.is_empty() {
                    regions.remove(&region);
                }
                return Lookup::Failed(error);
            }
            Some(None) => {}
            None => {
                places.insert(place.clone(), None);
                let _ = requests.send((region, place));
            }
        }
        Lookup::Pending
    }

    /// How long the current mapping request has been running.
    pub fn delay(&self) -> Duration {
        lock(&self.busy_since).map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub(super) fn has_ended(&self) -> bool {
        self.has_ended.load(SeqCst)
    }

    pub(super) fn failure(&self) -> Option<MapError> {
        self.failure.get().cloned()
    }

    /// Stops new launches, and unmaps everything once the running ones have ended.
    pub(super) fn end(&self, failure: Option<MapError>) {
        failure.map(|failure| self.failure.set(failure));
        let Some(MappingTable { regions, unmappings, .. }) = lock(&self.table).take() else {
            return;
        };
        // This revocation is never applied, so every later claim fails.
        self.revocation_page.revoked().fetch_add(1, SeqCst);
        self.has_ended.store(true, SeqCst);
        let _ = unmappings.send((regions.into_values().flat_map(imports_of).collect(), u64::MAX));
    }

    fn connect(
        self: &Arc<Self>,
        path: PathBuf,
        secret: u64,
        revocation_page: &File,
        blocking_pool: &BlockingPool,
    ) -> io::Result<&Connection> {
        *lock(&self.busy_since) = Some(Instant::now());
        let (pipe, far_end) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        let connection = Connection::to(&path)?;
        let connection = self.connection.get_or_init(|| connection);
        let hello = sharing::encode(&Hello { secret, process: process::unique_id() });
        connection.send(
            &hello,
            &[self.fence_page.file.as_fd(), revocation_page.as_fd(), far_end.as_fd()],
        )?;
        // The unmapper may have exited before there was a connection for it to close.
        if self.has_ended() {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let link = self.clone();
        blocking_pool.spawn(move || link.watch(pipe)).map(|_| connection)
    }

    fn open_all(&self, mut opener: Opener, requests: &Receiver<(u64, SegmentOnGpu)>) {
        for (region, place) in requests.iter().take_while(|_| !self.has_ended()) {
            *lock(&self.busy_since) = Some(Instant::now());
            lock(&self.table).iter_mut().for_each(|table| table.in_progress = Some(region));
            let opened = opener.open(region, &place);
            *lock(&self.busy_since) = None;
            if let Err(MapError::NoAnswer) = opened {
                return self.end(Some(MapError::NoAnswer));
            }
            let mut table = lock(&self.table);
            // If the region was revoked meanwhile, the entry is gone or belongs to a later request.
            let live_table = table.as_mut().filter(|table| table.in_progress.is_some());
            let entry = live_table.and_then(|table| table.regions.get_mut(&region));
            match entry.and_then(|places| places.get_mut(&place)).filter(|entry| entry.is_none()) {
                Some(entry) => *entry = Some(opened),
                None => drop(table),
            }
        }
    }

    /// Reads revocations until the exporter or the link ends.
    fn watch(&self, pipe: OwnedFd) {
        let (mut pipe, mut regions) = (File::from(pipe), [0; 4096]);
        while let Some(connection) = self.connection.get() {
            match connection.wait_for_readable(pipe.as_fd()).then(|| pipe.read(&mut regions)) {
                Some(Ok(len @ 1..)) => self.forget(regions[..len].as_chunks().0),
                Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => {}
                _ => break,
            }
        }
        self.end(None);
    }

    fn forget(&self, revoked: &[[u8; 8]]) {
        let mut table = lock(&self.table);
        let Some(MappingTable { regions, in_progress, unmappings, .. }) = &mut *table else {
            return;
        };
        in_progress.take_if(|region| revoked.contains(&region.to_le_bytes()));
        let places = revoked.iter().filter_map(|&id| regions.remove(&u64::from_le_bytes(id)));
        let imports = places.flat_map(imports_of).collect();
        let applied = self.applied.fetch_add(revoked.len() as u64, SeqCst) + revoked.len() as u64;
        let _ = unmappings.send((imports, applied));
    }

    fn unmap_all(&self, unmappings: &Receiver<Unmapping>) {
        for (imports, applied) in unmappings {
            let mut claims = self.revocation_page.claims();
            wait_until(|_| self.revocation_page.is_settled(&mut claims, &self.fence_page));
            drop(imports);
            self.revocation_page.unmapped().store(applied, SeqCst);
        }
        self.connection.get().inspect(|connection| connection.hang_up());
    }
}
