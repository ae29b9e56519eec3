//! Links over reliable datagrams, which is how cxi, efa and verbs are used.
//!
//! A stable endpoint holds the receives, and an outbound endpoint posts everything else. RMA cannot
//! be cancelled, so when a closed link's operations hang, the outbound endpoint is replaced.
//! Closing the old one can take seconds, so it has its own completion queue and is closed on the
//! blocking pool.

use std::ops::RangeInclusive;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use slotmap::SecondaryMap;

use super::poll_gap::PollGap;
use super::pool::{ENVELOPE_BYTES, Envelope};
use super::traffic::{PostTarget, Traffic};
use super::{Transport, arm_queue};
use crate::fabric::{AddressVector, CompletionQueue, Domain, Endpoint, FabricError, Profile};
use crate::rail::{Cause, Fault, LinkId, LinkStats, SocketPath};
use crate::sys::blocking::{BlockingCall, BlockingPool};
use crate::sys::{descriptors, logging};
use crate::wire::{MAX_PEERS, RailAddress, RmaTarget};

/// cxi documents a race in which a wake-up is lost, so sleeps grow only as the rail stays idle.
const SLEEPS: RangeInclusive<Duration> = Duration::from_millis(50)..=Duration::from_secs(1);
/// A long sleep counts as a polling gap, which costs the next active-message write a round trip. So
/// sleeps stay short for this long after such a write.
const WRITES_EXPECTED_FOR: Duration = Duration::from_secs(60);
/// Longer than a short sleep, and shorter than an initiator waits for a cancelled write.
const POLL_GAP: Duration = Duration::from_millis(80);
const SLEEP_WHILE_REPLACING: Duration = Duration::from_millis(1);
/// How long healthy links' operations on a replaced endpoint may go without a completion.
const GRACE: Duration = Duration::from_millis(250);

struct Outbound {
    endpoint: Arc<Endpoint>,
    cq: Arc<CompletionQueue>,
    serial: u64,
}

impl Outbound {
    fn post_target(&self, address: u64) -> PostTarget {
        PostTarget { endpoint: self.endpoint.clone(), address, serial: self.serial }
    }
}

/// An outbound endpoint that has been replaced, and takes no new operations.
struct Retired {
    /// Present while operations of healthy links are left to complete.
    endpoint: Option<Arc<Endpoint>>,
    closing: Option<BlockingCall>,
    cq: Arc<CompletionQueue>,
    serial: u64,
    quiet_since: Option<Instant>,
}

pub(super) struct Datagram {
    outbound: Option<Outbound>,
    retired: Vec<Retired>,
    last_serial: u64,
    stable: Arc<Endpoint>,
    cq: Arc<CompletionQueue>,
    cq_entries: usize,
    av: Arc<AddressVector>,
    domain: Arc<Domain>,
    profile: &'static Profile,
    blocking_pool: BlockingPool,
    /// The length of the stable endpoint's name, and that name.
    envelope: Envelope,
    /// Each link's destination, by name and by address.
    destinations: SecondaryMap<LinkId, (Vec<u8>, u64)>,
    /// Each link's RMA targets, the current one last. An operation may still use an earlier one.
    rma_targets: SecondaryMap<LinkId, Vec<RmaTarget>>,
    inbound: FxHashMap<Vec<u8>, LinkId>,
    /// The closed links that have yet to drain, and when they were closed.
    closing: FxHashMap<LinkId, Instant>,
    /// A link to ourselves, to ring the doorbell for an open batch when nothing else is to be posted.
    loopback: Option<LinkId>,
    poll_gap: PollGap,
    poll_gaps: u32,
    now: Instant,
    last_completion: Instant,
    /// When a write last arrived as an active message.
    last_write: Option<Instant>,
}

fn name_in(envelope: &Envelope) -> Option<&[u8]> {
    envelope[1..].get(..envelope[0].into())
}

impl Datagram {
    pub fn new(
        domain: &Arc<Domain>,
        cq_entries: usize,
        blocking_pool: &BlockingPool,
    ) -> Result<Self, FabricError> {
        let (av, cq) = (AddressVector::open(domain)?, CompletionQueue::open(domain, cq_entries)?);
        // A separate address vector, since rxm crashes if one grows while a message is unexpected.
        let stable =
            Arc::new(Endpoint::datagram(domain, &domain.info, &cq, &AddressVector::open(domain)?)?);
        let (name, mut envelope) = (stable.name()?, [0; ENVELOPE_BYTES]);
        let too_long = FabricError { call: "fi_getname", code: libc::ENAMETOOLONG };
        envelope[1..].get_mut(..name.len()).ok_or(too_long)?.copy_from_slice(&name);
        envelope[0] = name.len() as u8;
        let (destinations, rma_targets, inbound, closing) = Default::default();
        let now = Instant::now();
        let mut datagram = Self {
            outbound: None,
            retired: Vec::new(),
            last_serial: 0,
            stable,
            cq,
            cq_entries,
            av,
            domain: domain.clone(),
            profile: domain.profile,
            blocking_pool: blocking_pool.clone(),
            envelope,
            destinations,
            rma_targets,
            inbound,
            closing,
            loopback: None,
            poll_gap: PollGap::of_at_least(POLL_GAP),
            poll_gaps: 0,
            now,
            last_completion: now,
            last_write: None,
        };
        datagram.outbound = Some(datagram.open_outbound()?);
        Ok(datagram)
    }

    fn open_outbound(&mut self) -> Result<Outbound, FabricError> {
        let (endpoint, cq) = descriptors::with_cloexec(|| {
            let cq = CompletionQueue::open(&self.domain, self.cq_entries)?;
            Endpoint::sender(&self.domain, &cq, &self.av).map(|endpoint| (endpoint, cq))
        })?;
        self.last_serial += 1;
        Ok(Outbound { endpoint: Arc::new(endpoint), cq, serial: self.last_serial })
    }

    pub fn name(&self) -> &[u8] {
        name_in(&self.envelope).unwrap_or_default()
    }

    fn add(
        &mut self,
        traffic: &mut Traffic,
        name: &[u8],
        owner: Option<u64>,
    ) -> Result<LinkId, FabricError> {
        let address = self.av.insert(name)?;
        let link = traffic.add_link(
            owner,
            self.envelope,
            self.outbound.as_ref().map(|outbound| outbound.post_target(address)),
        );
        self.destinations.insert(link, (name.to_vec(), address));
        Ok(link)
    }

    fn forget(&mut self, traffic: &mut Traffic, link: LinkId) {
        traffic.links.remove(link);
        if let Some((name, _)) = self.destinations.remove(link) {
            self.av.remove(&name);
        }
        self.rma_targets.remove(link).iter().flatten().for_each(|it| self.av.remove(&it.endpoint));
    }

    fn forget_idle_senders(&mut self, traffic: &mut Traffic) {
        let idle: Vec<_> =
            self.inbound.extract_if(|_, link| !traffic.links[*link].is_busy()).collect();
        for (_, link) in idle {
            traffic.report(link, Fault::closed());
            self.forget(traffic, link);
        }
    }

    /// Whether the link's hung operations justify closing the outbound endpoint.
    fn needs_new_endpoint(&self, traffic: &Traffic, id: LinkId) -> bool {
        let serial = self.outbound.as_ref().map(|outbound| outbound.serial);
        if !serial.is_some_and(|serial| traffic.users_of(serial).any(|user| user == id)) {
            return false;
        }
        let Some(closing_wait) = self.profile.closing_wait else { return true };
        // The NIC ends all RMA by itself, and closing would only wait for that.
        if traffic.links[id].holds_rma() {
            return self.closing.get(&id).is_none_or(|since| since.elapsed() >= closing_wait);
        }
        // Hung sends cost only buffers.
        let unwatched = traffic.links.values().filter(|link| link.closing || link.owner.is_none());
        2 * unwatched.map(|link| link.posted).sum::<usize>() >= self.profile.tuning.send_buffers
    }

    fn replace_outbound(&mut self, traffic: &mut Traffic) {
        if let Some(Outbound { endpoint, cq, serial }) = self.outbound.take() {
            let endpoint = Some(endpoint);
            self.retired.push(Retired { endpoint, closing: None, cq, serial, quiet_since: None });
        }
        traffic.batch_is_open = false;
        // Opened before the old one closes, the new endpoint gets another name. Otherwise a peer
        // that resumes and fetches an abandoned message would get a later one with the same number.
        let nic = self.domain.info.domain();
        self.outbound = (self.open_outbound())
            .inspect_err(|error| logging::warn!("cannot reopen an endpoint on {nic}: {error}"))
            .ok();
        for (link, &(_, address)) in &self.destinations {
            traffic.links[link].path =
                self.outbound.as_ref().map(|outbound| outbound.post_target(address));
        }
    }

    /// Drains and closes the retired endpoints. Returns whether anything completed on one.
    #[cold]
    fn progress_retired(&mut self, traffic: &mut Traffic, now: Instant) -> bool {
        let (before, mut completed) = (self.retired.len(), false);
        self.retired.retain_mut(|retired| {
            if let Some(closing) = &retired.closing {
                let is_closed = closing.is_done();
                if is_closed {
                    traffic.abort_posted(retired.serial, &retired.cq);
                }
                return !is_closed;
            }
            if traffic.reap(&retired.cq) > 0 {
                (retired.quiet_since, completed) = (None, true);
            }
            let is_healthy = |link| traffic.links.get(link).is_some_and(|link| !link.closing);
            if now - *retired.quiet_since.get_or_insert(now) >= GRACE
                || !traffic.users_of(retired.serial).any(is_healthy)
            {
                let endpoint = retired.endpoint.take();
                retired.closing = Some(self.blocking_pool.start(move || drop(endpoint)));
            }
            true
        });
        // The NIC may have had no room for another endpoint until now.
        if self.outbound.is_none() && self.retired.len() < before {
            self.replace_outbound(traffic);
        }
        completed
    }

    fn count_poll_gap(&mut self) {
        self.poll_gaps = self.poll_gaps.saturating_add(self.poll_gap.has_ended().into());
    }

    fn longest_sleep(&self) -> Duration {
        if !self.retired.is_empty() {
            SLEEP_WHILE_REPLACING
        } else if self.last_write.is_some_and(|last| self.now - last < WRITES_EXPECTED_FOR) {
            *SLEEPS.start()
        } else {
            ((self.now - self.last_completion) * 2).clamp(*SLEEPS.start(), *SLEEPS.end())
        }
    }

    fn end_batch(&mut self, traffic: &mut Traffic) {
        if self.loopback.is_none() {
            let name = self.name().to_vec();
            self.loopback = self.add(traffic, &name, None).ok();
        }
        let Some(link) = self.loopback.filter(|&link| !traffic.links[link].is_busy()) else {
            return;
        };
        if let Ok(empty) = traffic.reserve(link, 0) {
            traffic.send(link, empty);
        }
    }
}

impl Transport for Datagram {
    fn receiver(&self) -> &Arc<Endpoint> {
        &self.stable
    }

    fn open(
        &mut self,
        traffic: &mut Traffic,
        address: &RailAddress,
        _: Option<SocketPath>,
        owner: u64,
    ) -> Result<LinkId, Fault> {
        if self.outbound.is_none() {
            self.replace_outbound(traffic);
        }
        self.add(traffic, &address.endpoint, Some(owner))
            .map_err(|error| Fault::new(Cause::Unreachable, error))
    }

    /// An inbound link is only a return address, which the sender's next message would bring back.
    fn close(&mut self, traffic: &mut Traffic, id: LinkId) {
        if let Some(link) =
            traffic.links.get_mut(id).filter(|link| link.owner.is_some() && !link.closing)
        {
            (link.closing, link.quiet_since) = (true, None);
            traffic.drop_queued(id);
            self.closing.insert(id, Instant::now());
        }
    }

    fn poll_gaps(&mut self) -> u32 {
        self.count_poll_gap();
        self.last_write = Some(self.now);
        self.poll_gaps
    }

    fn link_of(&mut self, traffic: &mut Traffic, envelope: &Envelope) -> Option<LinkId> {
        let name = name_in(envelope)?;
        if let Some(&link) = self.inbound.get(name) {
            return Some(link);
        }
        if self.inbound.len() >= MAX_PEERS {
            self.forget_idle_senders(traffic);
        }
        let link = self.add(traffic, name, None).ok()?;
        self.inbound.insert(name.to_vec(), link);
        Some(link)
    }

    fn poll(&mut self, traffic: &mut Traffic, now: Instant) -> bool {
        self.count_poll_gap();
        let sent = self.outbound.as_ref().map_or(0, |outbound| traffic.reap(&outbound.cq));
        let mut completed = sent + traffic.reap(&self.cq) > 0;
        if !self.retired.is_empty() {
            completed |= self.progress_retired(traffic, now);
        }
        if traffic.batch_is_open {
            traffic.flush();
        }
        if traffic.batch_is_open {
            self.end_batch(traffic);
        }
        if !self.closing.is_empty() {
            let drained: Vec<_> =
                self.closing.extract_if(|link, _| traffic.links[*link].posted == 0).collect();
            drained.into_iter().for_each(|(link, _)| self.forget(traffic, link));
        }
        self.now = now;
        if completed {
            self.last_completion = now;
        }
        completed
    }

    fn give_up(&mut self, traffic: &mut Traffic, link: LinkId) {
        traffic.drop_queued(link);
        if self.needs_new_endpoint(traffic, link) || self.outbound.is_none() {
            logging::info!(
                "replacing an endpoint on {}, to stop operations that hang",
                self.domain.info.domain()
            );
            self.replace_outbound(traffic);
        }
    }

    fn set_rma_target(&mut self, traffic: &mut Traffic, id: LinkId, target: RmaTarget) {
        let (Some(link), Some(targets)) = (traffic.links.get_mut(id), self.rma_targets.entry(id))
        else {
            return;
        };
        let targets = targets.or_default();
        if targets.last() == Some(&target) {
            return;
        }
        if !link.holds_rma() {
            targets.drain(..).for_each(|earlier| self.av.remove(&earlier.endpoint));
        }
        link.rma_target =
            self.av.insert(&target.endpoint).ok().map(|address| (address, target.mask));
        targets.extend(link.rma_target.map(|_| target));
    }

    fn link_stats(&mut self, traffic: &mut Traffic, link: LinkId) -> Option<LinkStats> {
        let is_acknowledged = traffic.links.get_mut(link)?.is_acknowledged();
        Some(LinkStats { is_acknowledged, ..LinkStats::default() })
    }

    fn arm(&mut self, descriptors: &mut Vec<RawFd>) -> Duration {
        let longest = self.longest_sleep();
        let queues = self.outbound.iter().map(|outbound| &outbound.cq).chain([&self.cq]);
        queues.map(|cq| arm_queue(cq, descriptors)).fold(longest, Duration::min)
    }
}

impl Drop for Datagram {
    /// An endpoint may use its operations' memory until it has closed.
    fn drop(&mut self) {
        self.outbound = None;
        self.retired
            .iter()
            .filter_map(|retired| retired.closing.as_ref())
            .for_each(BlockingCall::wait);
    }
}
