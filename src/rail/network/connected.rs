//! Links as connections, for tcp, where only closing a connection stops its data.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use slotmap::{Key, SecondaryMap};

use super::acceptor::{Acceptor, Backlog};
use super::poll_gap::PollGap;
use super::pool::{ENVELOPE_BYTES, Envelope};
use super::traffic::{PostTarget, Traffic};
use super::{Transport, arm_queue};
use crate::fabric::{
    CompletionQueue, Connection, ConnectionRequest, Connector, Endpoint, FabricError,
};
use crate::rail::{Cause, Fault, LinkId, LinkStats, SocketPath};
use crate::sys::process::random;
use crate::sys::tcp::{Socket, TcpStats};
use crate::sys::{descriptors, logging};
use crate::wire::RailAddress;

/// How often a busy-polled rail reads connection events. Each read costs two system calls, so it is
/// rarer while no connection is being made.
const EVENT_INTERVAL: Duration = Duration::from_millis(2);
const EVENT_INTERVAL_WHILE_CONNECTING: Duration = Duration::from_micros(100);
/// How long partial messages may hold every receive before more are posted or freed.
const RECEIVE_STARVATION_TIMEOUT: Duration = Duration::from_millis(250);
/// After this long without a poll, connections are checked for resets before they are read.
const POLL_GAP: Duration = Duration::from_millis(20);

struct LinkEndpoint {
    endpoint: Arc<Endpoint>,
    /// Identifies this link's incoming messages. The other end's nonce differs in its lowest bit.
    nonce: u64,
    needs_mtu_check: bool,
    /// The byte count at the last call of `has_moved`.
    last_bytes: u64,
}

impl LinkEndpoint {
    fn flow(&self) -> Option<TcpStats> {
        self.endpoint.socket.as_ref().map(Socket::flow)
    }
}

pub(super) struct Connected {
    ends: SecondaryMap<LinkId, LinkEndpoint>,
    by_endpoint: FxHashMap<usize, LinkId>,
    by_nonce: FxHashMap<u64, LinkId>,
    backlog: Backlog,
    /// One stream of an engine listens for all.
    acceptor: Option<Acceptor>,
    connector: Connector,
    cq: Arc<CompletionQueue>,
    next_event_poll: Option<Instant>,
    /// While links outnumber receives: when to check for starvation next, and the messages so far.
    starvation_check: Option<(Instant, u64)>,
    poll_gap: PollGap,
}

/// Each link has its own endpoint, so the link's id serves as the endpoint's serial.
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
            next_event_poll: None,
            starvation_check: None,
            poll_gap: PollGap::of_at_least(POLL_GAP),
        }
    }

    fn add(
        &mut self,
        traffic: &mut Traffic,
        endpoint: Endpoint,
        (nonce, needs_mtu_check): (u64, bool),
        owner: Option<u64>,
    ) -> LinkId {
        self.next_event_poll = None;
        let mut envelope = [0; ENVELOPE_BYTES];
        envelope[..8].copy_from_slice(&(nonce ^ 1).to_le_bytes());
        let link = traffic.add_link(owner, envelope, None);
        self.by_endpoint.insert(endpoint.id(), link);
        self.by_nonce.insert(nonce, link);
        self.ends.insert(
            link,
            LinkEndpoint { endpoint: Arc::new(endpoint), nonce, needs_mtu_check, last_bytes: 0 },
        );
        link
    }

    fn answer(&mut self, traffic: &mut Traffic, request: ConnectionRequest) {
        // Skip the token, by which the acceptor has already routed the request.
        let parameters = (request.data.get(size_of::<u64>()..))
            .and_then(<[u8]>::split_first_chunk)
            .map(|(nonce, needs_mtu_check)| (u64::from_le_bytes(*nonce), needs_mtu_check == [1]));
        let Some(parameters) = parameters.filter(|(nonce, _)| !self.by_nonce.contains_key(nonce))
        else {
            return;
        };
        match self.connector.accept(request) {
            Ok(endpoint) => drop(self.add(traffic, endpoint, parameters, None)),
            Err(error) => logging::debug!("cannot accept a connection: {error}"),
        }
    }

    fn on_connected(&mut self, traffic: &mut Traffic, link: LinkId) {
        let LinkEndpoint { endpoint, needs_mtu_check, .. } = &self.ends[link];
        let post_target =
            PostTarget { endpoint: endpoint.clone(), address: 0, serial: serial_of(link) };
        traffic.links[link].path = Some(post_target);
        let Some(socket) = &endpoint.socket else { return };
        // Not earlier, since the provider turns keepalive off while it connects.
        socket.keep_alive();
        if *needs_mtu_check && traffic.send_filler(link, socket.segment_bytes()).is_err() {
            traffic.report(link, Fault::new(Cause::Aborted, "no buffer is free"));
        }
    }

    /// A sender that is slow or stalls in mid-message holds a receive, so each connection gets one.
    /// If there are too many for that, the silent connections are closed, and healthy peers
    /// reconnect.
    #[cold]
    fn relieve_receive_starvation(&mut self, traffic: &mut Traffic, now: Instant) {
        let last =
            self.starvation_check.replace((now + RECEIVE_STARVATION_TIMEOUT, traffic.received));
        let Some((_, received)) = last else { return };
        if !traffic.are_receives_taken(&self.connector.receiver, &self.cq)
            || traffic.overflow_receives(&self.connector.receiver)
            || received != traffic.received
        {
            return;
        }
        let is_silent = |end: &LinkEndpoint| {
            end.flow().is_some_and(|it| it.since_last_data >= RECEIVE_STARVATION_TIMEOUT)
        };
        for (link, _) in self.ends.iter().filter(|(_, end)| is_silent(end)) {
            let reason = "silent connections held every receive buffer";
            traffic.report(link, Fault::new(Cause::Aborted, reason));
        }
    }

    /// Closes a link's connection without reading any other. Returns whether it was open.
    fn disconnect(&mut self, traffic: &mut Traffic, id: LinkId) -> bool {
        let Some(end) = self.ends.remove(id) else { return false };
        self.by_endpoint.remove(&end.endpoint.id());
        self.by_nonce.remove(&end.nonce);
        (traffic.links[id].path, traffic.links[id].closing) = (None, true);
        let socket = end.endpoint.socket.iter();
        socket.filter(|socket| socket.flow().is_retransmitting).for_each(Socket::give_up);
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

    /// An initiator resets a connection on which it abandons writes. The kernel would still deliver
    /// their data to the provider, so this precedes any call that reads the connections.
    #[inline]
    fn drop_reset_links(&mut self, traffic: &mut Traffic) {
        if !self.poll_gap.has_ended() {
            return;
        }
        let inbound = self.ends.iter().filter(|(link, _)| traffic.links[*link].owner.is_none());
        let sockets = inbound.filter_map(|(link, end)| Some((link, end.endpoint.socket.as_ref()?)));
        let reset = Socket::reset_by_peer(sockets.collect());
        for &link in &reset {
            traffic.report(link, Fault::new(Cause::Aborted, "the peer reset the connection"));
            self.disconnect(traffic, link);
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
                        self.on_connected(traffic, link);
                    }
                }
                Connection::Lost { endpoint, code, reason } => {
                    if let Some(&link) = self.by_endpoint.get(&endpoint) {
                        // Messages that arrived before the disconnect are still delivered.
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
        way: Option<SocketPath>,
        owner: u64,
    ) -> Result<LinkId, Fault> {
        let SocketPath { from, to, needs_mtu_check, .. } =
            way.ok_or_else(|| Fault::new(Cause::Unreachable, "it has no address"))?;
        let nonce = random();
        let data = [
            &address.token.to_le_bytes()[..],
            &(nonce ^ 1).to_le_bytes(),
            &[needs_mtu_check.into()],
        ];
        let fault = |error: FabricError| match error.code {
            libc::ECONNREFUSED => Fault::new(Cause::Refused, error),
            code if descriptors::is_exhaustion(code) => {
                Fault::new(Cause::Exhausted, descriptors::EXHAUSTED)
            }
            _ => Fault::new(Cause::Unreachable, error),
        };
        let endpoint = self.connector.connect(from, to, &data.concat()).map_err(fault)?;
        Ok(self.add(traffic, endpoint, (nonce, needs_mtu_check), Some(owner)))
    }

    fn close(&mut self, traffic: &mut Traffic, id: LinkId) {
        self.drop_reset_links(traffic);
        if self.disconnect(traffic, id) {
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
        let due = self.next_event_poll.is_none_or(|next| now >= next);
        if due {
            let is_connecting = traffic.links.values().any(|link| link.path.is_none());
            let interval =
                if is_connecting { EVENT_INTERVAL_WHILE_CONNECTING } else { EVENT_INTERVAL };
            self.next_event_poll = Some(now + interval);
            if self.ends.len() < traffic.receives {
                self.starvation_check = None;
            } else if self.starvation_check.is_none_or(|(next, _)| now >= next) {
                self.relieve_receive_starvation(traffic, now);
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
        let TcpStats {
            bytes, is_retransmitting, retransmissions, out_of_order, rtt, min_rtt, ..
        } = flow;
        // A flow that a middlebox has dropped is noticed only when something is sent on it.
        if flow.is_drained && traffic.links[link].path.is_some() {
            let _ = traffic.send_filler(link, 0);
        }
        let is_acknowledged = bytes > 0 && !is_retransmitting && !flow.has_unanswered_probes;
        Some(LinkStats {
            bytes,
            is_retransmitting,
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
        bytes >= std::mem::replace(&mut end.last_bytes, bytes) + LinkStats::PROGRESS_BYTES
    }

    fn arm(&mut self, descriptors: &mut Vec<RawFd>) -> Duration {
        self.next_event_poll = None;
        let limit = arm_queue(&self.cq, descriptors);
        let limit = self.starvation_check.map_or(limit, |_| limit.min(RECEIVE_STARVATION_TIMEOUT));
        let limit = self.acceptor.as_mut().map_or(limit, |it| limit.min(it.arm(descriptors)));
        let armed = [self.connector.events.arm(), self.backlog.arm()];
        descriptors.extend(armed.iter().flatten());
        if armed.contains(&None) { Duration::ZERO } else { limit }
    }
}
