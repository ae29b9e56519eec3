//! Links as connections, which is how tcp is used: only closing one stops the bytes on it.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use slotmap::{Key, SecondaryMap};

use super::absence::Absence;
use super::acceptor::{Acceptor, Backlog};
use super::pool::{ENVELOPE_BYTES, Envelope};
use super::traffic::{Exit, Traffic};
use super::{Transport, arm_queue};
use crate::fabric::{
    CompletionQueue, Connection, ConnectionRequest, Connector, Endpoint, FabricError,
};
use crate::rail::{Cause, Fault, LinkId, LinkStats, Way};
use crate::sys::process::random;
use crate::sys::tcp::{Flow, Socket};
use crate::sys::{descriptors, logging};
use crate::wire::RailAddress;

/// How often connection events are looked for while the rail is being polled without a pause. Each
/// look costs two system calls, so it is rarer while no connection is being made.
const EVENT_INTERVAL: Duration = Duration::from_millis(2);
const EVENT_INTERVAL_WHILE_CONNECTING: Duration = Duration::from_micros(100);
/// How long every receive may be held in mid-message, before room is made.
const JAM_TIMEOUT: Duration = Duration::from_millis(250);
/// After this long without a look, the connections are asked for resets before they are read.
const ABSENCE: Duration = Duration::from_millis(20);

struct End {
    endpoint: Arc<Endpoint>,
    /// Marks the messages that arrive here. The other end's differs in its lowest bit.
    nonce: u64,
    is_vetted: bool,
    /// The bytes that had arrived when it was last asked whether it moves.
    odometer: u64,
}

impl End {
    fn flow(&self) -> Option<Flow> {
        self.endpoint.socket.as_ref().map(Socket::flow)
    }
}

pub(super) struct Connected {
    ends: SecondaryMap<LinkId, End>,
    by_endpoint: FxHashMap<usize, LinkId>,
    by_nonce: FxHashMap<u64, LinkId>,
    backlog: Backlog,
    /// One stream of an engine listens for all.
    acceptor: Option<Acceptor>,
    connector: Connector,
    cq: Arc<CompletionQueue>,
    next_look: Option<Instant>,
    /// While links outnumber receives: when to look for a jam, and the messages received so far.
    jam_watch: Option<(Instant, u64)>,
    absence: Absence,
}

/// Each link has an endpoint to itself.
fn serial_of(link: LinkId) -> u64 {
    link.data().as_ffi()
}

impl Connected {
    pub fn new(connector: Connector, cq: Arc<CompletionQueue>, backlog: Backlog) -> Self {
        let (by_endpoint, by_nonce) = Default::default();
        Self {
            ends: SecondaryMap::new(),
            by_endpoint,
            by_nonce,
            backlog,
            acceptor: None,
            connector,
            cq,
            next_look: None,
            jam_watch: None,
            absence: Absence::of_at_least(ABSENCE),
        }
    }

    fn add(
        &mut self,
        traffic: &mut Traffic,
        endpoint: Endpoint,
        (nonce, is_vetted): (u64, bool),
        owner: Option<u64>,
    ) -> LinkId {
        self.next_look = None;
        let mut envelope = [0; ENVELOPE_BYTES];
        envelope[..8].copy_from_slice(&(nonce ^ 1).to_le_bytes());
        let link = traffic.add_link(owner, envelope, None);
        self.by_endpoint.insert(endpoint.id(), link);
        self.by_nonce.insert(nonce, link);
        self.ends.insert(link, End { endpoint: Arc::new(endpoint), nonce, is_vetted, odometer: 0 });
        link
    }

    fn answer(&mut self, traffic: &mut Traffic, request: ConnectionRequest) {
        // The token comes first, and has led the request here.
        let terms = (request.data.get(size_of::<u64>()..))
            .and_then(<[u8]>::split_first_chunk)
            .map(|(nonce, is_vetted)| (u64::from_le_bytes(*nonce), is_vetted == [1]));
        let Some(terms) = terms.filter(|(nonce, _)| !self.by_nonce.contains_key(nonce)) else {
            return;
        };
        match self.connector.accept(request) {
            Ok(endpoint) => drop(self.add(traffic, endpoint, terms, None)),
            Err(error) => logging::debug!("cannot accept a connection: {error}"),
        }
    }

    fn on_made(&mut self, traffic: &mut Traffic, link: LinkId) {
        let End { endpoint, is_vetted, .. } = &self.ends[link];
        let exit = Exit { endpoint: endpoint.clone(), address: 0, serial: serial_of(link) };
        traffic.links[link].path = Some(exit);
        let Some(socket) = &endpoint.socket else { return };
        // Only now, since the provider turns it off as the connection is made.
        socket.keep_alive();
        if *is_vetted && traffic.send_filler(link, socket.segment_bytes()).is_err() {
            traffic.report(link, Fault::new(Cause::Aborted, "no buffer is free"));
        }
    }

    /// A sender that is slow or stalls in mid-message holds a receive, so each connection gets one.
    /// Where they are too many for that, the silent ones are closed, and the healthy connect again.
    #[cold]
    fn clear_jam(&mut self, traffic: &mut Traffic, now: Instant) {
        let last = self.jam_watch.replace((now + JAM_TIMEOUT, traffic.received));
        let Some((_, received)) = last else { return };
        if !traffic.are_receives_taken(&self.connector.receiver, &self.cq)
            || traffic.overflow_receives(&self.connector.receiver)
            || received != traffic.received
        {
            return;
        }
        let is_silent = |end: &End| end.flow().is_some_and(|it| it.since_last_data >= JAM_TIMEOUT);
        for (link, _) in self.ends.iter().filter(|(_, end)| is_silent(end)) {
            let reason = "silent connections held every receive buffer";
            traffic.report(link, Fault::new(Cause::Aborted, reason));
        }
    }

    /// Closes a link's connection, and reads no other. Says whether it was open.
    fn hang_up(&mut self, traffic: &mut Traffic, id: LinkId) -> bool {
        let Some(end) = self.ends.remove(id) else { return false };
        self.by_endpoint.remove(&end.endpoint.id());
        self.by_nonce.remove(&end.nonce);
        (traffic.links[id].path, traffic.links[id].closing) = (None, true);
        let socket = end.endpoint.socket.iter();
        socket.filter(|socket| socket.flow().is_unheard).for_each(Socket::give_up);
        true
    }

    /// Ends the operations of a link whose connection is closed.
    fn forget(&mut self, traffic: &mut Traffic, id: LinkId) {
        traffic.drop_queued(id);
        if traffic.links[id].posted > 0 {
            traffic.abort_posted(serial_of(id), &self.cq);
        }
        traffic.links.remove(id);
    }

    /// An initiator resets a connection on which it leaves writes behind. The kernel would still
    /// hand those to the provider, so this comes before any call that reads the connections.
    #[inline]
    fn drop_reset_links(&mut self, traffic: &mut Traffic) {
        if !self.absence.has_ended() {
            return;
        }
        let inbound = self.ends.iter().filter(|(link, _)| traffic.links[*link].owner.is_none());
        let sockets = inbound.filter_map(|(link, end)| Some((link, end.endpoint.socket.as_ref()?)));
        let reset = Socket::those_reset(sockets.collect());
        for &link in &reset {
            traffic.report(link, Fault::new(Cause::Aborted, "the peer reset the connection"));
            self.hang_up(traffic, link);
        }
        reset.into_iter().for_each(|link| self.forget(traffic, link));
    }

    fn handle_events(&mut self, traffic: &mut Traffic) -> bool {
        let mut any = self.acceptor.as_ref().is_some_and(Acceptor::poll);
        for _ in 0..64 {
            self.drop_reset_links(traffic);
            let Some(event) = self.connector.events.poll() else {
                let Some(request) = self.backlog.take() else { break };
                self.answer(traffic, request);
                any = true;
                continue;
            };
            any = true;
            match event {
                Connection::Requested { .. } => {}
                Connection::Made { endpoint } => {
                    if let Some(&link) = self.by_endpoint.get(&endpoint) {
                        self.on_made(traffic, link);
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
        &self.connector.receiver
    }

    fn listen_for_all(&mut self, acceptor: Acceptor) {
        self.acceptor = Some(acceptor);
    }

    fn open(
        &mut self,
        traffic: &mut Traffic,
        address: &RailAddress,
        way: Option<Way>,
        owner: u64,
    ) -> Result<LinkId, Fault> {
        let Way { from, to, is_vetted, .. } =
            way.ok_or_else(|| Fault::new(Cause::Unreachable, "it has no address"))?;
        let nonce = random();
        let data =
            [&address.token.to_le_bytes()[..], &(nonce ^ 1).to_le_bytes(), &[is_vetted.into()]];
        let fault = |error: FabricError| match error.code {
            libc::ECONNREFUSED => Fault::new(Cause::Refused, error),
            code if descriptors::is_exhaustion(code) => {
                Fault::new(Cause::Exhausted, descriptors::EXHAUSTED)
            }
            _ => Fault::new(Cause::Unreachable, error),
        };
        let endpoint = self.connector.connect(from, to, &data.concat()).map_err(fault)?;
        Ok(self.add(traffic, endpoint, (nonce, is_vetted), Some(owner)))
    }

    fn close(&mut self, traffic: &mut Traffic, id: LinkId) {
        self.drop_reset_links(traffic);
        if self.hang_up(traffic, id) {
            self.forget(traffic, id);
        }
    }

    fn withdraw_writes(&mut self, link: LinkId) {
        self.ends.get(link).and_then(|end| end.endpoint.socket.as_ref()).inspect(|it| it.give_up());
    }

    fn is_withdrawn(&mut self, traffic: &mut Traffic, link: LinkId) -> bool {
        self.drop_reset_links(traffic);
        !self.ends.contains_key(link)
    }

    fn link_of(&mut self, _: &mut Traffic, envelope: &Envelope) -> Option<LinkId> {
        self.by_nonce.get(&u64::from_le_bytes(*envelope.first_chunk()?)).copied()
    }

    fn poll(&mut self, traffic: &mut Traffic, now: Instant) -> bool {
        self.drop_reset_links(traffic);
        let due = self.next_look.is_none_or(|next| now >= next);
        if due {
            let is_connecting = traffic.links.values().any(|link| link.path.is_none());
            let interval =
                if is_connecting { EVENT_INTERVAL_WHILE_CONNECTING } else { EVENT_INTERVAL };
            self.next_look = Some(now + interval);
            if self.ends.len() < traffic.receives {
                self.jam_watch = None;
            } else if self.jam_watch.is_none_or(|(next, _)| now >= next) {
                self.clear_jam(traffic, now);
            }
        }
        let completed = (due || !self.ends.is_empty()) && traffic.reap(&self.cq) > 0;
        (due && self.handle_events(traffic)) || completed
    }

    fn give_up(&mut self, traffic: &mut Traffic, link: LinkId) {
        traffic.report(link, Fault::new(Cause::Unreachable, "the peer takes no messages"));
    }

    fn link_stats(&mut self, traffic: &mut Traffic, link: LinkId) -> Option<LinkStats> {
        let flow = self.ends.get(link)?.flow()?;
        let Flow { bytes, is_unheard, retransmissions, out_of_order, rtt, min_rtt, .. } = flow;
        // A flow that has been forgotten on the way shows only once something is sent on it.
        if flow.is_drained && traffic.links[link].path.is_some() {
            let _ = traffic.send_filler(link, 0);
        }
        let is_acknowledged = bytes > 0 && !is_unheard && !flow.is_probing_in_vain;
        Some(LinkStats {
            bytes,
            is_unheard,
            is_acknowledged,
            retransmissions,
            out_of_order,
            rtt,
            min_rtt,
        })
    }

    fn has_moved(&mut self, link: LinkId) -> bool {
        let Some(end) = self.ends.get_mut(link) else { return false };
        let bytes = end.flow().unwrap_or_default().bytes;
        bytes >= std::mem::replace(&mut end.odometer, bytes) + LinkStats::PROGRESS_BYTES
    }

    fn arm(&mut self, descriptors: &mut Vec<RawFd>) -> Duration {
        self.next_look = None;
        let limit = arm_queue(&self.cq, descriptors);
        let limit = self.jam_watch.map_or(limit, |_| limit.min(JAM_TIMEOUT));
        let limit = self.acceptor.as_mut().map_or(limit, |it| limit.min(it.arm(descriptors)));
        let armed = [self.connector.events.arm(), self.backlog.arm()];
        descriptors.extend(armed.iter().flatten());
        if armed.contains(&None) { Duration::ZERO } else { limit }
    }
}
