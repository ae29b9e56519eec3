//! RMA on GPU memory by libfabric's shm provider.
//!
//! The provider cannot cut off one peer, lets a stalled peer block the rest, and takes at most 256.
//! So each link gets its own pair of endpoints, named after its nonce. Two endpoints of one process
//! share their mappings and cannot be closed separately. So the process has one domain, and a link
//! within the process is a single loopback endpoint.

use std::cell::UnsafeCell;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use slotmap::SecondaryMap;

use super::RmaBackend;
use super::mailbox::{self, Mailbox, MailboxLayout};
use super::presence;
use crate::fabric::{
    AddressVector, CompletionQueue, Context, Domain, Endpoint, FabricError, Info, MemoryRange,
    MemoryRegion, Request,
};
use crate::rail::registry::Registry;
use crate::rail::{
    Cause, Event, Fault, LinkId, Posted, Reach, Registrar, Registration, Rma, Token,
};
use crate::sys::fork::{self, PerProcess};
use crate::sys::signals::keeping_signal_handlers;
use crate::sys::sync::lock;
use crate::sys::warnings::Warnings;
use crate::sys::{files, process};
use crate::wire::RailAddress;

/// The most operations in flight on a link.
const DEPTH: usize = 16;
/// The size of an endpoint's file in libfabric 2.1.
const FILE_BYTES: u64 = 16 << 20;
/// Progress within an operation shows in no completion, so we keep polling for this long.
const BUSY_POLL_TIME: Duration = Duration::from_millis(50);

struct ShmEnd {
    endpoint: Endpoint,
    cq: Arc<CompletionQueue>,
    av: Arc<AddressVector>,
    other_name: Vec<u8>,
    other: Option<u64>,
    contexts: Box<[UnsafeCell<Context>; DEPTH]>,
}

/// The domain and endpoints that the engines of a process share.
struct SharedDomain {
    /// By nonce, whose lowest bit differs between the two ends of a link.
    ends: FxHashMap<u64, ShmEnd>,
    domain: Arc<Domain>,
}

/// One engine's registrations in the shared domain.
pub(super) struct ShmRegions(Registry<MemoryRegion, Arc<Domain>>);

impl Registrar for ShmRegions {
    unsafe fn register(&self, range: MemoryRange) -> Result<Registration, String> {
        self.0.while_open(|regions, domain| {
            // SAFETY: the caller's promise.
            let region = unsafe { MemoryRegion::register(domain, None, range) };
            Registration::keep(region, regions)
        })
    }

    fn deregister(&self, handle: usize) {
        self.0.remove(handle);
    }

    fn reach(&self, address: &RailAddress) -> Reach {
        Mailbox::open(address.into(), Shm::LAYOUT).map_or(Reach::Nothing, |_| Reach::Rma)
    }
}

fn name(mailbox: u64, nonce: u64) -> Vec<u8> {
    presence::file_name(mailbox, &(suffix(nonce) + "\0")).into_bytes()
}

fn suffix(nonce: u64) -> String {
    format!("-{nonce:016x}")
}

impl ShmEnd {
    fn open(
        domain: &Arc<Domain>,
        own_name: &[u8],
        other_name: Vec<u8>,
    ) -> Result<Self, FabricError> {
        let (av, cq) = (AddressVector::open(domain)?, CompletionQueue::open(domain, 4 * DEPTH)?);
        let info = domain.info.with_source(own_name)?;
        let endpoint = keeping_signal_handlers(|| Endpoint::datagram(domain, &info, &cq, &av))?;
        Ok(Self { endpoint, cq, av, other_name, other: None, contexts: Box::default() })
    }

    /// The provider's file is sparse, so both ends would crash on it once `/dev/shm` is full.
    fn open_reserved(
        domain: &Arc<Domain>,
        mailbox: u64,
        nonce: u64,
        other_name: Vec<u8>,
    ) -> io::Result<Self> {
        // Opening the endpoint already touches some of the file's pages.
        if mailbox::room()? < FILE_BYTES {
            return Err(io::ErrorKind::StorageFull.into());
        }
        let end =
            Self::open(domain, &name(mailbox, nonce), other_name).map_err(io::Error::other)?;
        let file = presence::options().open(presence::path(mailbox, &suffix(nonce)))?;
        files::allocate(&file, file.metadata()?.len() as usize).map(|()| end)
    }

    /// The peer's address. Inserted late, since its endpoint opens only on our first message.
    fn other(&mut self) -> Result<u64, FabricError> {
        match self.other {
            Some(address) => Ok(address),
            None => Ok(*self.other.insert(self.av.insert(&self.other_name)?)),
        }
    }
}

struct ShmLink {
    /// The key of the link's endpoint in [`SharedDomain::ends`].
    nonce: u64,
    peer: Arc<Mailbox>,
    /// The endpoint belongs to an initiator in this process. We may close it, but not poll it.
    borrowed: bool,
    operations: [Option<Token>; DEPTH],
    /// The provider returns `FI_EAGAIN` until the target has seen our name.
    was_busy: bool,
    quiet_since: Option<Instant>,
}

pub(super) struct Shm {
    provider: Arc<Mutex<SharedDomain>>,
    own: Arc<Mailbox>,
    links: SecondaryMap<LinkId, ShmLink>,
    pub regions: Arc<ShmRegions>,
    events: Vec<Event>,
    warnings: Warnings,
}

/// The shared word that identifies the mailbox's process.
fn mark_of(mailbox: &Mailbox) -> &AtomicU64 {
    // SAFETY: the mailbox was opened with our layout, whose rkey table is this one word.
    unsafe { &*(mailbox.rkey_table() as *const _) }
}

impl Shm {
    pub const LAYOUT: MailboxLayout = MailboxLayout { large_bytes: 0, rkey_table_bytes: 8 };

    pub fn new(info: Info, own: &Arc<Mailbox>) -> Result<Self, FabricError> {
        static PROVIDER: PerProcess<Mutex<Weak<Mutex<SharedDomain>>>> = PerProcess::new();
        let mut shared = lock(PROVIDER.get());
        let provider = match shared.upgrade() {
            Some(provider) => provider,
            None => Arc::new(Mutex::new(SharedDomain {
                ends: FxHashMap::default(),
                domain: Domain::open(info)?,
            })),
        };
        *shared = Arc::downgrade(&provider);
        mark_of(own).store(process::unique_id(), Relaxed);
        let regions = Arc::new(ShmRegions(Registry::new(lock(&provider).domain.clone())));
        Ok(Self {
            provider,
            own: own.clone(),
            links: SecondaryMap::new(),
            regions,
            events: Vec::new(),
            warnings: Warnings::default(),
        })
    }
}

impl RmaBackend for Shm {
    fn attach(
        &mut self,
        link: LinkId,
        peer: &Arc<Mailbox>,
        mut nonce: u64,
        outbound: bool,
    ) -> Result<(), Fault> {
        let within_process = mark_of(peer).load(Relaxed) == process::unique_id();
        let borrowed = within_process && !outbound;
        if borrowed {
            nonce ^= 1;
        } else {
            let other_name = if within_process {
                name(self.own.address.id, nonce)
            } else {
                name(peer.address.id, nonce ^ 1)
            };
            let mut provider = lock(&self.provider);
            let end =
                ShmEnd::open_reserved(&provider.domain, self.own.address.id, nonce, other_name)
                    .map_err(|error| {
                        let reason = format!(
                            "cannot open an shm endpoint: {error}; check the room in /dev/shm"
                        );
                        self.warnings.once(reason.clone());
                        Fault::new(Cause::Unreachable, reason)
                    })?;
            provider.ends.insert(nonce, end);
        }
        let operations = [None; DEPTH];
        self.links.insert(
            link,
            ShmLink {
                nonce,
                peer: peer.clone(),
                borrowed,
                operations,
                was_busy: false,
                quiet_since: None,
            },
        );
        Ok(())
    }

    fn detach(&mut self, link: LinkId) {
        let Some(link) = self.links.remove(link) else { return };
        lock(&self.provider).ends.remove(&link.nonce);
        let aborted = link.operations.into_iter().flatten();
        self.events
            .extend(aborted.map(|token| Event::Completed { token, result: Err(Fault::closed()) }));
    }

    unsafe fn post(&mut self, link: LinkId, _: &Arc<Mailbox>, rma: &Rma, token: Token) -> Posted {
        let mut provider = lock(&self.provider);
        let Some(link) = self.links.get_mut(link) else { return Posted::Busy };
        let (Some(end), Some(slot)) =
            (provider.ends.get_mut(&link.nonce), link.operations.iter().position(Option::is_none))
        else {
            return Posted::Busy;
        };
        let _delay = fork::delay();
        let mut request = Request::default();
        request.set_rma(rma.operation.into(), rma.descriptor, rma.remote.key, rma.pieces());
        // SAFETY: the caller's promise, and the context is not reused until it has completed.
        let result = end.other().and_then(|other| unsafe {
            end.endpoint.post(&request, other, end.contexts[slot].get(), false)
        });
        link.was_busy = result.as_ref().is_err_and(FabricError::is_busy);
        link.peer.notify();
        match result {
            Ok(()) => link.operations[slot] = Some(token),
            Err(_) if link.was_busy => return Posted::Busy,
            Err(error) => self
                .events
                .push(Event::Completed { token, result: Err(Fault::new(Cause::Rejected, error)) }),
        }
        Posted::Pending
    }

    fn poll(&mut self, now: Instant, events: &mut Vec<Event>) -> bool {
        events.append(&mut self.events);
        if self.links.is_empty() {
            return false;
        }
        let (provider, mut eager) = (lock(&self.provider), false);
        // Even on its data path, shm can lock the list of all endpoints.
        let _delay = fork::delay();
        for link in self.links.values_mut() {
            let Some(end) = provider.ends.get(&link.nonce).filter(|_| !link.borrowed) else {
                continue;
            };
            let completed = end.cq.poll(|completion| {
                let slot = completion.context.wrapping_sub(end.contexts.as_ptr() as usize)
                    / size_of::<Context>();
                if let Some(token) = link.operations.get_mut(slot).and_then(Option::take) {
                    let result = completion
                        .result
                        .map(drop)
                        .map_err(|failure| Fault::new(Cause::Rejected, failure.reason));
                    events.push(Event::Completed { token, result });
                }
            });
            if completed > 0 {
                link.quiet_since = None;
            }
            if std::mem::take(&mut link.was_busy) || link.operations.iter().any(Option::is_some) {
                link.peer.notify();
                eager |= now - *link.quiet_since.get_or_insert(now) < BUSY_POLL_TIME;
            }
        }
        eager
    }

    fn longest_sleep(&self) -> Duration {
        if self.events.is_empty() { Duration::MAX } else { Duration::ZERO }
    }
}

impl Drop for Shm {
    fn drop(&mut self) {
        let mut provider = lock(&self.provider);
        self.links.values().for_each(|link| drop(provider.ends.remove(&link.nonce)));
        self.regions.0.close();
    }
}
