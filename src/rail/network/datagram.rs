//! Links over reliable datagrams, which is how cxi, efa and verbs are used.
//!
//! A stable endpoint holds the registrations and the receives. Everything leaves by a second one.
//! RMA cannot be cancelled, so when a closed link's operations hang, that one is replaced. On cxi
//! that is the last resort, since the whole engine waits while the endpoint closes.

use std::os::fd::RawFd;
use std::rc::Rc;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use slotmap::SecondaryMap;

use super::Transport;
use super::pool::{ENVELOPE_BYTES, Envelope};
use super::traffic::Traffic;
use crate::fabric::{AddressVector, CompletionQueue, Domain, Endpoint, FabricError, Profile, cxi};
use crate::rail::{Cause, Fault, LinkId};
use crate::sync::lock;
use crate::wire::{MAX_PEERS, RailAddress};

/// cxi documents a race in which a wake-up is lost, so its sleeps stay short.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

/// When any rail of the process last replaced an endpoint.
static LAST_REPLACED: Mutex<Option<Instant>> = Mutex::new(None);

pub(super) struct Datagram {
    outbound: Option<Rc<Endpoint>>,
    stable: Rc<Endpoint>,
    av: Rc<AddressVector>,
    domain: Rc<Domain>,
    profile: &'static Profile,
    /// The length of the stable endpoint's name, and that name.
    envelope: Envelope,
    /// Each link's destination, by name and by address.
    destinations: SecondaryMap<LinkId, (Vec<u8>, u64)>,
    inbound: FxHashMap<Vec<u8>, LinkId>,
    /// The closed links that have yet to drain, and when they were closed.
    closing: FxHashMap<LinkId, Instant>,
    /// A link to ourselves, for when a run has to be ended and there is nothing else to post.
    doorbell: Option<LinkId>,
}

fn name_in(envelope: &Envelope) -> Option<&[u8]> {
    envelope[1..].get(..envelope[0].into())
}

impl Datagram {
    pub fn new(domain: &Rc<Domain>, cq: &Rc<CompletionQueue>) -> Result<Self, FabricError> {
        let av = AddressVector::open(domain)?;
        let stable = Rc::new(Endpoint::datagram(domain, &domain.info, cq, &av)?);
        let outbound = Some(Rc::new(Endpoint::datagram(domain, &domain.info, cq, &av)?));
        let (name, mut envelope) = (stable.name()?, [0; ENVELOPE_BYTES]);
        let too_long = FabricError { call: "fi_getname", code: libc::ENAMETOOLONG };
        envelope[1..].get_mut(..name.len()).ok_or(too_long)?.copy_from_slice(&name);
        envelope[0] = name.len() as u8;
        let (destinations, inbound, closing) = Default::default();
        Ok(Self {
            outbound,
            stable,
            av,
            domain: domain.clone(),
            profile: Profile::of(&domain.info.provider()),
            envelope,
            destinations,
            inbound,
            closing,
            doorbell: None,
        })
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
            self.outbound.clone().map(|endpoint| (endpoint, address)),
        );
        self.destinations.insert(link, (name.to_vec(), address));
        Ok(link)
    }

    fn forget(&mut self, traffic: &mut Traffic, link: LinkId) {
        traffic.links.remove(link);
        if let Some((name, _)) = self.destinations.remove(link) {
            self.av.remove(&name);
        }
    }

    fn forget_idle_senders(&mut self, traffic: &mut Traffic) {
        let idle: Vec<_> =
            self.inbound.extract_if(|_, link| !traffic.links[*link].is_busy()).collect();
        for (_, link) in idle {
            traffic.report(link, Fault::closed());
            self.forget(traffic, link);
        }
    }

    /// Whether the link's operations, which hang, are worth the closing of the endpoint.
    fn has_to_cut(&self, traffic: &Traffic, id: LinkId) -> bool {
        let link = &traffic.links[id];
        if link.posted == 0 || !self.profile.slingshot {
            return link.posted > 0;
        }
        // The NIC ends all RMA by itself, and closing would only wait for that.
        if link.holds_rma() {
            return self.closing.get(&id).is_none_or(|since| since.elapsed() >= cxi::CLOSING_WAIT);
        }
        // Messages that nobody receives cost only buffers. The rails take turns to free them, so
        // that our other peers never miss us for long.
        let unwatched = traffic.links.values().filter(|link| link.closing || link.owner.is_none());
        2 * unwatched.map(|link| link.posted).sum::<usize>() >= self.profile.tuning.buffers
            && lock(&LAST_REPLACED).is_none_or(|time| time.elapsed() >= cxi::CLOSING_WAIT)
    }

    fn replace_outbound(&mut self, traffic: &mut Traffic) {
        let cq = traffic.cq.clone();
        let open = || Endpoint::datagram(&self.domain, &self.domain.info, &cq, &self.av);
        // Opened first, it gets another name. A peer that wakes and fetches an abandoned message
        // then finds nobody, where it would find a later message under the same number.
        let successor = open();
        traffic.links.values_mut().for_each(|link| link.path = None);
        (self.outbound, traffic.run_is_open) = (None, false);
        *lock(&LAST_REPLACED) = Some(Instant::now());
        traffic.abort_posted();
        match successor.or_else(|_| open()) {
            Ok(endpoint) => {
                let endpoint = self.outbound.insert(Rc::new(endpoint));
                for (link, (_, address)) in &self.destinations {
                    traffic.links[link].path = Some((endpoint.clone(), *address));
                }
            }
            Err(error) => tracing::warn!(
                "cannot reopen an endpoint on {}: {error}",
                self.domain.info.domain()
            ),
        }
    }

    fn end_run(&mut self, traffic: &mut Traffic) {
        if self.doorbell.is_none() {
            let name = self.name().to_vec();
            self.doorbell = self.add(traffic, &name, None).ok();
        }
        let Some(link) = self.doorbell.filter(|&link| !traffic.links[link].is_busy()) else {
            return;
        };
        if let Ok(empty) = traffic.reserve(link, 0) {
            traffic.send(link, empty);
        }
    }
}

impl Transport for Datagram {
    fn receiver(&self) -> &Rc<Endpoint> {
        &self.stable
    }

    fn open(
        &mut self,
        traffic: &mut Traffic,
        address: &RailAddress,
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

    fn poll(&mut self, traffic: &mut Traffic, _: Instant) -> bool {
        let completed = traffic.reap() > 0;
        if traffic.run_is_open {
            traffic.flush();
        }
        if traffic.run_is_open {
            self.end_run(traffic);
        }
        if !self.closing.is_empty() {
            let drained: Vec<_> =
                self.closing.extract_if(|link, _| traffic.links[*link].posted == 0).collect();
            drained.into_iter().for_each(|(link, _)| self.forget(traffic, link));
        }
        completed
    }

    fn give_up(&mut self, traffic: &mut Traffic, link: LinkId) {
        traffic.drop_queued(link);
        if self.has_to_cut(traffic, link) || self.outbound.is_none() {
            tracing::info!(
                "replacing an endpoint on {}, to stop operations that hang",
                self.domain.info.domain()
            );
            self.replace_outbound(traffic);
        }
    }

    fn arm(&mut self, _: &mut Vec<RawFd>) -> Duration {
        LONGEST_SLEEP
    }
}
