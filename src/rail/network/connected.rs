//! Links as connections, which is how tcp is used: only closing one stops the bytes on it.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use slotmap::{Key, SecondaryMap};

use super::pool::{ENVELOPE_BYTES, Envelope};
use super::traffic::{Exit, Traffic};
use super::{Transport, arm_queue};
use crate::fabric::{CompletionQueue, Connection, Endpoint, Info, Listener};
use crate::rail::{Cause, Fault, LinkId};
use crate::sys::process::random;
use crate::wire::RailAddress;

/// How often connection events are looked for while the rail is being polled without a pause. Each
/// look costs two system calls, so it is rarer while no connection is being made.
const EVENT_INTERVAL: Duration = Duration::from_millis(2);
const EVENT_INTERVAL_WHILE_CONNECTING: Duration = Duration::from_micros(100);

struct Socket {
    endpoint: Arc<Endpoint>,
    /// Marks the messages that arrive here. The other end's differs in its lowest bit.
    nonce: u64,
}

pub(super) struct Connected {
    ends: SecondaryMap<LinkId, Socket>,
    by_endpoint: FxHashMap<usize, LinkId>,
    by_nonce: FxHashMap<u64, LinkId>,
    listener: Listener,
    cq: Arc<CompletionQueue>,
    token: u64,
    next_look: Option<Instant>,
}

/// Each link has an endpoint to itself.
fn serial_of(link: LinkId) -> u64 {
    link.data().as_ffi()
}

impl Connected {
    pub fn new(listener: Listener, cq: Arc<CompletionQueue>, token: u64) -> Self {
        let (by_endpoint, by_nonce) = Default::default();
        Self {
            ends: SecondaryMap::new(),
            by_endpoint,
            by_nonce,
            listener,
            cq,
            token,
            next_look: None,
        }
    }

    fn add(
        &mut self,
        traffic: &mut Traffic,
        endpoint: Endpoint,
        nonce: u64,
        owner: Option<u64>,
    ) -> LinkId {
        self.next_look = None;
        let mut envelope = [0; ENVELOPE_BYTES];
        envelope[..8].copy_from_slice(&(nonce ^ 1).to_le_bytes());
        let link = traffic.add_link(owner, envelope, None);
        self.by_endpoint.insert(endpoint.id(), link);
        self.by_nonce.insert(nonce, link);
        self.ends.insert(link, Socket { endpoint: Arc::new(endpoint), nonce });
        link
    }

    fn answer(&mut self, traffic: &mut Traffic, request: Info, data: &[u8]) {
        let nonce = data
            .strip_prefix(&self.token.to_le_bytes())
            .and_then(<[u8]>::first_chunk)
            .map(|bytes| u64::from_le_bytes(*bytes));
        let Some(nonce) = nonce.filter(|nonce| !self.by_nonce.contains_key(nonce)) else {
            return self.listener.reject(request);
        };
        match self.listener.accept(request) {
            Ok(endpoint) => drop(self.add(traffic, endpoint, nonce, None)),
            Err(error) => tracing::warn!("cannot accept a connection: {error}; check `ulimit -n`"),
        }
    }

    fn handle_events(&mut self, traffic: &mut Traffic) -> bool {
        let mut any = false;
        for _ in 0..64 {
            let Some(event) = self.listener.events.poll() else { break };
            any = true;
            match event {
                Connection::Requested { request, data } => self.answer(traffic, request, &data),
                Connection::Made { endpoint } => {
                    if let Some(&link) = self.by_endpoint.get(&endpoint) {
                        let (endpoint, serial) =
                            (self.ends[link].endpoint.clone(), serial_of(link));
                        traffic.links[link].path = Some(Exit { endpoint, address: 0, serial });
                    }
                }
                Connection::Lost { endpoint, code, reason } => {
                    if let Some(&link) = self.by_endpoint.get(&endpoint) {
                        // What arrived before the end still counts.
                        while traffic.reap(&self.cq) > 0 {}
                        let fault = traffic.fault(code, reason);
                        let cause = if fault.cause == Cause::Rejected {
                            Cause::Aborted
                        } else {
                            fault.cause
                        };
                        traffic.report(link, Fault { cause, ..fault });
                    }
                }
            }
        }
        any
    }
}

impl Transport for Connected {
    fn receiver(&self) -> &Arc<Endpoint> {
        &self.listener.receiver
    }

    fn open(
        &mut self,
        traffic: &mut Traffic,
        address: &RailAddress,
        owner: u64,
    ) -> Result<LinkId, Fault> {
        let nonce = random();
        let data = [address.token.to_le_bytes(), (nonce ^ 1).to_le_bytes()].concat();
        let endpoint = self.listener.connect(&address.endpoint, &data).map_err(|error| {
            let cause =
                if error.code == libc::ECONNREFUSED { Cause::Refused } else { Cause::Unreachable };
            Fault::new(cause, error)
        })?;
        Ok(self.add(traffic, endpoint, nonce, Some(owner)))
    }

    fn close(&mut self, traffic: &mut Traffic, id: LinkId) {
        let Some(end) = self.ends.remove(id) else { return };
        self.by_endpoint.remove(&end.endpoint.id());
        self.by_nonce.remove(&end.nonce);
        (traffic.links[id].path, traffic.links[id].closing) = (None, true);
        drop(end);
        traffic.drop_queued(id);
        if traffic.links[id].posted > 0 {
            traffic.abort_posted(serial_of(id), &self.cq);
        }
        traffic.links.remove(id);
    }

    fn link_of(&mut self, _: &mut Traffic, envelope: &Envelope) -> Option<LinkId> {
        self.by_nonce.get(&u64::from_le_bytes(*envelope.first_chunk()?)).copied()
    }

    fn poll(&mut self, traffic: &mut Traffic, now: Instant) -> bool {
        let due = self.next_look.is_none_or(|next| now >= next);
        if due {
            let is_connecting = traffic.links.values().any(|link| link.path.is_none());
            let interval =
                if is_connecting { EVENT_INTERVAL_WHILE_CONNECTING } else { EVENT_INTERVAL };
            self.next_look = Some(now + interval);
        }
        let completed = (due || !self.ends.is_empty()) && traffic.reap(&self.cq) > 0;
        (due && self.handle_events(traffic)) || completed
    }

    fn give_up(&mut self, traffic: &mut Traffic, link: LinkId) {
        traffic.report(link, Fault::new(Cause::Unreachable, "the peer takes no messages"));
    }

    fn arm(&mut self, descriptors: &mut Vec<RawFd>) -> Duration {
        self.next_look = None;
        let limit = arm_queue(&self.cq, descriptors);
        let descriptor = self.listener.events.arm();
        descriptors.extend(descriptor);
        descriptor.map_or(Duration::ZERO, |_| limit)
    }
}
