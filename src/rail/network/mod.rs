//! A rail on one libfabric domain.

mod connected;
mod datagram;
mod order;
mod pool;
mod traffic;

use std::os::fd::RawFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use slab::Slab;

use self::connected::Connected;
use self::datagram::Datagram;
use self::pool::{Envelope, Pool};
use self::traffic::Traffic;
use super::{
    Buffer, Cause, Event, Fault, LinkId, NoBuffer, Posted, Rail, Registration, Rma, Role, Token,
    Traits,
};
use crate::fabric::{
    CompletionQueue, Domain, Endpoint, Exposure, FabricError, Info, Listener, MemoryRegion,
    Profile, Verb, cxi,
};
use crate::plan::Operation;
use crate::sys::process::random;
use crate::wire::{RailAddress, RemoteKey};

/// The most operations that we keep in the provider's queue.
const MAX_DEPTH: usize = 1024;
/// How long the RMA of a closed link may go without a completion before it is cut off.
const DRAIN_PATIENCE: Duration = Duration::from_millis(250);
/// How long a link may hold buffers without a completion while others have none.
const HOARDING_PATIENCE: Duration = Duration::from_millis(250);
const UPKEEP_INTERVAL: Duration = Duration::from_millis(20);

/// How links map to endpoints.
trait Transport {
    /// Where receives are posted and registrations are bound.
    fn receiver(&self) -> &Rc<Endpoint>;
    fn open(
        &mut self,
        traffic: &mut Traffic,
        address: &RailAddress,
        owner: u64,
    ) -> Result<LinkId, Fault>;
    fn close(&mut self, traffic: &mut Traffic, link: LinkId);
    fn link_of(&mut self, traffic: &mut Traffic, envelope: &Envelope) -> Option<LinkId>;
    fn poll(&mut self, traffic: &mut Traffic, now: Instant) -> bool;
    /// Frees what a link holds, since nothing on it completes and no owner watches it.
    fn give_up(&mut self, traffic: &mut Traffic, link: LinkId);
    fn arm(&mut self, descriptors: &mut Vec<RawFd>) -> Duration;
}

/// The fields drop in this order: endpoints first, and the pool that they use last.
struct NetworkRail {
    transport: Box<dyn Transport>,
    regions: Slab<MemoryRegion>,
    traffic: Traffic,
    domain: Rc<Domain>,
    timeout: Duration,
    next_upkeep: Option<Instant>,
}

impl From<Operation> for Verb {
    fn from(operation: Operation) -> Self {
        match operation {
            Operation::Read => Self::Read,
            Operation::Write => Self::Write,
        }
    }
}

/// `network` names the network where the provider's own name for it says too little.
pub(super) fn open(
    info: Info,
    profile: &'static Profile,
    network: Option<String>,
    timeout: Duration,
) -> Result<(Traits, Box<dyn Rail>), FabricError> {
    let domain = Domain::open(info)?;
    let info = &domain.info;
    if profile.slingshot {
        cxi::trust_descriptors(&domain).unwrap_or_else(|error| {
            tracing::warn!("each operation will look its buffer up, which is slower: {error}")
        });
    }
    let mut tuning = profile.tuning;
    tuning.operation_bytes = tuning.operation_bytes.min(info.max_bytes());
    tuning.message_bytes =
        tuning.message_bytes.min(info.max_bytes().saturating_sub(pool::ENVELOPE_BYTES));
    let depth = info.queue_depth().clamp(1, MAX_DEPTH);
    let pool =
        Pool::new(&tuning, depth).map_err(|_| FabricError { call: "mmap", code: libc::ENOMEM })?;
    // cxi aborts when its event queue overflows, and refuses posts when that is half full.
    let cq = CompletionQueue::open(&domain, 4 * pool.slots())?;

    let token = random();
    let (endpoint, transport): (_, Box<dyn Transport>) = if profile.connected {
        let listener = Listener::open(&domain, &cq)?;
        (listener.name()?, Box::new(Connected::new(listener, token)))
    } else {
        let datagram = Datagram::new(&domain, &cq)?;
        (datagram.name().to_vec(), Box::new(datagram))
    };
    let (mut regions, mut descriptor) = (Slab::new(), 0);
    // cxi looks each message up in its cache, where one entry then serves the whole pool.
    if info.needs_local_registration() || profile.slingshot {
        let mapping = &pool.arena.mapping;
        let range = Exposure {
            address: mapping.address(),
            len: mapping.len(),
            device: None,
            dmabuf: None,
            remote: false,
        };
        // SAFETY: the pool is dropped after the regions.
        let region = unsafe { MemoryRegion::register(&domain, Some(transport.receiver()), range) }?;
        if info.needs_local_registration() {
            descriptor = region.descriptor();
        }
        regions.insert(region);
    }
    let mut traffic = Traffic::new(pool, descriptor, cq, depth, profile);
    traffic.receive_on(transport.receiver());

    let provider = Profile::core_of(&info.provider()).to_owned();
    let network = network.unwrap_or_else(|| info.network());
    let traits = Traits {
        name: info.domain(),
        role: if profile.software { Role::Software } else { Role::Hardware },
        address: RailAddress {
            provider,
            network,
            endpoint,
            token,
            message_bytes: tuning.message_bytes as u32,
        },
        pci: info.pci_address(),
        bits_per_second: info.bits_per_second(),
        one_sided: profile.one_sided,
        takes_gpu: info.takes_gpu_memory(),
        takes_dmabuf: profile.takes_dmabuf,
        slingshot: profile.slingshot,
        registration_bytes: profile.registration_bytes,
        max_pieces: info.max_pieces(),
        tuning,
    };
    Ok((
        traits,
        Box::new(NetworkRail { transport, regions, traffic, domain, timeout, next_upkeep: None }),
    ))
}

impl NetworkRail {
    /// Keeps the deadlines of the links that no owner watches: inbound and closed ones. When stalled
    /// links hold all the buffers between them, it also breaks those that an owner still waits for.
    fn upkeep(&mut self, now: Instant) {
        self.next_upkeep = Some(now + UPKEEP_INTERVAL);
        let is_starved = std::mem::take(&mut self.traffic.is_starved);
        let mut overdue = Vec::new();
        for (id, link) in self.traffic.links.iter_mut().filter(|(_, link)| link.is_busy()) {
            let is_watched = link.owner.is_some() && !link.closing;
            let patience = match is_watched {
                _ if is_starved && link.holds_buffers() => HOARDING_PATIENCE,
                true => Duration::MAX,
                false if link.holds_rma() => DRAIN_PATIENCE,
                false => self.timeout,
            };
            if now - *link.quiet_since.get_or_insert(now) >= patience {
                link.quiet_since = None;
                overdue.push((id, is_watched));
            }
        }
        for (link, is_watched) in overdue {
            if is_watched {
                let reason = "it has stalled, and holds buffers that other peers need";
                self.traffic.report(link, Fault::new(Cause::Aborted, reason));
            } else {
                self.transport.give_up(&mut self.traffic, link);
            }
        }
    }
}

impl Drop for NetworkRail {
    fn drop(&mut self) {
        self.traffic.links.clear();
    }
}

impl Rail for NetworkRail {
    unsafe fn register(&mut self, range: Exposure) -> Result<Registration, String> {
        // SAFETY: the caller's promise.
        let region =
            unsafe { MemoryRegion::register(&self.domain, Some(self.transport.receiver()), range) };
        let region = region.map_err(|error| error.explain_registration())?;
        let (descriptor, key) =
            (region.descriptor(), RemoteKey { key: region.key(), origin: region.origin });
        Ok(Registration { handle: self.regions.insert(region), descriptor, key })
    }

    fn deregister(&mut self, handle: usize) {
        self.regions.try_remove(handle);
    }

    fn open(&mut self, address: &RailAddress, owner: u64) -> Result<LinkId, Fault> {
        self.transport.open(&mut self.traffic, address, owner)
    }

    fn close(&mut self, link: LinkId) {
        self.transport.close(&mut self.traffic, link);
    }

    unsafe fn post(&mut self, link: LinkId, rma: &Rma, token: Token) -> Posted {
        self.traffic.post(link, rma, token)
    }

    fn reserve(&mut self, link: LinkId, len: usize) -> Result<Buffer, NoBuffer> {
        self.traffic.reserve(link, len)
    }

    fn send(&mut self, link: LinkId, buffer: Buffer) {
        self.traffic.send(link, buffer);
    }

    fn recycle(&mut self, buffer: Buffer) {
        self.traffic.release(buffer.slot);
        self.traffic.receive_on(self.transport.receiver());
    }

    fn is_quiet(&self, link: LinkId) -> bool {
        self.traffic.links.get(link).is_none_or(|link| !link.is_busy())
    }

    fn flush(&mut self) {
        self.traffic.flush();
    }

    fn poll(&mut self, now: Instant, events: &mut Vec<Event>) -> bool {
        let active = self.transport.poll(&mut self.traffic, now);
        if self.next_upkeep.is_none_or(|next| now >= next) {
            self.upkeep(now);
        }
        let mut arrived = std::mem::take(&mut self.traffic.arrived);
        self.traffic.order.release(now, &mut arrived);
        for (envelope, buffer) in arrived.drain(..) {
            match self.transport.link_of(&mut self.traffic, &envelope) {
                Some(link) => events.push(Event::Received { link, buffer }),
                None => self.traffic.release(buffer.slot),
            }
        }
        self.traffic.arrived = arrived;
        self.traffic.receive_on(self.transport.receiver());
        events.append(&mut self.traffic.events);
        active
    }

    fn arm(&mut self, descriptors: &mut Vec<RawFd>) -> Duration {
        let traffic = &self.traffic;
        if !traffic.events.is_empty() || !traffic.arrived.is_empty() {
            return Duration::ZERO;
        }
        let limit = match traffic.cq.arm() {
            Some(descriptor) => {
                descriptors.push(descriptor);
                if traffic.is_backed_up() || traffic.order.is_holding() {
                    Duration::from_micros(200)
                } else {
                    Duration::MAX
                }
            }
            None if traffic.cq.can_wait() => Duration::ZERO,
            None => Duration::from_millis(1),
        };
        limit.min(self.transport.arm(descriptors))
    }
}
