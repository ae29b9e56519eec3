//! Listens for all the tcp streams of an engine, so that the engine needs only one port.
//!
//! A connection request names its stream by a token, and is handed to that stream's worker.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use crossbeam::channel::{self, Receiver, Sender};
use rustc_hash::FxHashMap;

use crate::addresses::{Address, Interface};
use crate::fabric::{ConnectionRequest, Domain, FabricError, Listener, cxi};
use crate::sys::network::can_bind;
use crate::sys::waker::Waker;
use crate::sys::{descriptors, logging};
use crate::wire::{ListenAddress, ListenKind};

/// The retry interval for a connection that waits for a free file descriptor.
const EXHAUSTED_INTERVAL: Duration = Duration::from_millis(50);
/// Processes that start together can bind the same port, and only one of them can then listen.
const LISTEN_ATTEMPTS: usize = 64;
const REQUESTS_IN_A_TURN: usize = 64;

/// The requests that wait for one stream.
pub(super) struct Backlog {
    requests: Receiver<ConnectionRequest>,
    waker: Arc<Waker>,
}

impl Backlog {
    pub fn take(&self) -> Option<ConnectionRequest> {
        // Reset first, so that a request that arrives just after the check ends the next sleep.
        self.waker.reset();
        self.requests.try_recv().ok()
    }

    /// The descriptor that signals the next request, or `None` if one waits already.
    pub fn arm(&self) -> Option<RawFd> {
        self.requests.is_empty().then(|| self.waker.descriptor())
    }
}

#[derive(Default)]
pub(crate) struct Acceptor {
    /// Each stream's request queue and waker, by its token.
    streams: FxHashMap<u64, (Sender<ConnectionRequest>, Arc<Waker>)>,
    listener: Option<Listener>,
    /// By interface name.
    listen_addresses: FxHashMap<String, Vec<ListenAddress>>,
    /// The first address's port. The others use it too, so a router may forward it to any of them.
    port: Option<u16>,
    is_exhausted: bool,
}

/// Why an engine cannot listen, if all ports are in use.
pub(crate) fn explain_full_range(error: &FabricError) -> Option<String> {
    let range = ["FI_TCP_PORT_LOW_RANGE", "FI_TCP_PORT_HIGH_RANGE"].map(cxi::environment);
    (error.code == libc::EADDRINUSE).then(|| match range {
        [low, Some(high)] => format!(
            "the port range {}-{high} is full; each engine needs one port, so widen it with \
             FI_TCP_PORT_LOW_RANGE and FI_TCP_PORT_HIGH_RANGE, or end what holds those ports",
            low.as_deref().unwrap_or("0")
        ),
        _ => "the kernel's port range is full; widen net.ipv4.ip_local_port_range, or end what \
              holds those ports"
            .into(),
    })
}

impl Acceptor {
    /// Adds a stream on `interface`. Gives its listen addresses and its queue of connection requests.
    pub(super) fn add_stream(
        &mut self,
        domain: &Arc<Domain>,
        interface: &Interface,
        token: u64,
    ) -> Result<(Vec<ListenAddress>, Backlog), FabricError> {
        let listen_addresses = match self.listen_addresses.get(&interface.name) {
            Some(listen_addresses) => listen_addresses.clone(),
            None => self.listen_on(domain, interface)?,
        };
        let waker = Waker::new().map(Arc::new).map_err(|error| FabricError {
            call: "eventfd",
            code: error.raw_os_error().unwrap_or(libc::EIO),
        })?;
        let (sender, requests) = channel::unbounded();
        self.streams.insert(token, (sender, waker.clone()));
        Ok((listen_addresses, Backlog { requests, waker }))
    }

    /// Succeeds if any address works, since binding can fail for a while, as for a new IPv6 address.
    fn listen_on(
        &mut self,
        domain: &Arc<Domain>,
        interface: &Interface,
    ) -> Result<Vec<ListenAddress>, FabricError> {
        let (mut listen_addresses, mut failures) = (Vec::new(), Vec::new());
        for (addresses, kind) in
            [(&interface.addresses, ListenKind::Rail), (&interface.standby, ListenKind::Standby)]
        {
            for address in addresses {
                match self.listen_at(domain, address) {
                    Ok(at) => listen_addresses.push(ListenAddress { at, kind }),
                    Err(error) => failures.push((address.ip, error)),
                }
            }
        }
        failures.sort_by_key(|(_, error)| error.code != libc::EADDRINUSE);
        if let Some((_, error)) = failures.first().filter(|_| listen_addresses.is_empty()) {
            return Err(error.clone());
        }
        for (ip, error) in failures {
            match explain_full_range(&error) {
                Some(reason) => logging::warn!("cannot listen at {ip}: {reason}"),
                None => logging::info!("cannot listen at {ip}: {error}"),
            }
        }
        interface.advertise(&mut listen_addresses);
        let listed: Vec<_> =
            listen_addresses.iter().map(|listen_address| listen_address.at.to_string()).collect();
        logging::info!("peers reach {} at {}", interface.name, listed.join(", "));
        self.listen_addresses.insert(interface.name.clone(), listen_addresses.clone());
        Ok(listen_addresses)
    }

    fn listen_at(
        &mut self,
        domain: &Arc<Domain>,
        address: &Address,
    ) -> Result<SocketAddr, FabricError> {
        let listener = match &mut self.listener {
            Some(listener) => listener,
            none => none.insert(Listener::open(domain)?),
        };
        let mut outcome = listener.listen(address.socket(address.ip, self.port.unwrap_or(0)));
        let any_port = address.socket(address.ip, 0);
        for _ in 0..LISTEN_ATTEMPTS {
            if !outcome.as_ref().is_err_and(|error| error.code == libc::EADDRINUSE) {
                break;
            }
            outcome = listener.listen(any_port);
        }
        match outcome {
            Ok(at) => self.port = self.port.or(Some(at.port())),
            // libfabric returns this both for a full port range and for an address that is not ready.
            Err(FabricError { call, code: libc::EADDRNOTAVAIL }) if can_bind(any_port) => {
                return Err(FabricError { call, code: libc::EADDRINUSE });
            }
            Err(_) => {}
        }
        outcome
    }

    /// Dispatches connection requests to their streams. Returns whether there were any.
    pub(super) fn poll(&self) -> bool {
        let requests = std::iter::from_fn(|| self.listener.as_ref()?.poll());
        let mut any = false;
        for request in requests.take(REQUESTS_IN_A_TURN) {
            any = true;
            let token = request.data.first_chunk().map(|token| u64::from_le_bytes(*token));
            if let Some((stream, waker)) = token.and_then(|token| self.streams.get(&token))
                && stream.send(request).is_ok()
            {
                waker.wake();
            }
        }
        any
    }

    /// Prepares for sleep, as [`crate::rail::Rail::arm`] does.
    pub(super) fn arm(&mut self, descriptors: &mut Vec<RawFd>) -> Duration {
        let Some(listener) = &self.listener else { return Duration::MAX };
        let is_exhausted = listener.has_backlog() && descriptors::are_exhausted();
        if !std::mem::replace(&mut self.is_exhausted, is_exhausted) && is_exhausted {
            logging::warn!("a peer's connection has to wait, since {}", descriptors::EXHAUSTED);
        }
        // A connection that cannot be accepted would wake us for ever.
        if is_exhausted {
            return EXHAUSTED_INTERVAL;
        }
        let armed = listener.arm();
        descriptors.extend(armed);
        armed.map_or(Duration::ZERO, |_| Duration::MAX)
    }
}
