//! Passive endpoints, and the making of connections.

use std::net::SocketAddr;
use std::ptr;
use std::sync::Arc;

use rustix::net::SocketAddrAny;

use super::domain::Domain;
use super::endpoint::{Endpoint, Parent, name_of};
use super::handle::{FabricError, Handle, Result, check, control_path};
use super::info::{Info, socket_address};
use super::queue::{CompletionQueue, Connection, EventQueue};
use crate::sys::fork;
use crate::sys::libfabric::*;
use crate::sys::tcp::Socket;

/// The passive endpoints of a domain, and the queues that all its connections share.
pub(crate) struct Listener {
    doors: Vec<(Option<Socket>, Handle<fid_pep>)>,
    pub receiver: Arc<Endpoint>,
    pub events: Arc<EventQueue>,
    /// Of the doors alone, so that reading it touches no connection and leaves `errno` as it is.
    pub requests: Arc<EventQueue>,
    cq: Arc<CompletionQueue>,
    domain: Arc<Domain>,
}

impl Drop for Listener {
    fn drop(&mut self) {
        // A child must not get a socket between the end of its claim and its closing.
        fork::delayed(|| self.doors.clear());
    }
}

impl Listener {
    pub fn open(domain: &Arc<Domain>, cq: &Arc<CompletionQueue>) -> Result<Self> {
        let (events, requests) = (EventQueue::open(domain)?, EventQueue::open(domain)?);
        let receiver = Arc::new(Endpoint::shared_receiver(domain, cq)?);
        let (doors, cq, domain) = (Vec::new(), cq.clone(), domain.clone());
        Ok(Self { doors, receiver, events, requests, cq, domain })
    }

    pub fn poll(&self) -> Option<Connection> {
        self.events.poll().or_else(|| {
            // Up to 2.1, tcp reads `errno` when a caller hangs up without a word. If that is an
            // old `EAGAIN`, it forgets the socket, which then stays open for good.
            // SAFETY: it is this thread's own.
            unsafe { *libc::__errno_location() = 0 };
            self.requests.poll()
        })
    }

    /// Listens at one more address. Gives that with its port.
    pub fn listen(&mut self, at: SocketAddr) -> Result<SocketAddr> {
        let _until_claimed = fork::delay();
        let (fabric, info) = (self.domain.fabric.raw(), self.domain.info.with_socket(at)?);
        // SAFETY: the fabric and the queue are open, and we keep them so. The table is the handle's.
        let (name, handle) = unsafe {
            let handle = Handle::open("fi_passive_ep", |out| {
                call!((*fabric).ops, passive_ep(fabric, info.raw(), out, ptr::null_mut()))
            })?;
            handle.bind("fi_pep_bind", &self.requests.handle, 0)?;
            check("fi_listen", control_path(|| call!((*handle.raw()).cm, listen(handle.raw()))))?;
            (name_of(&handle, (*handle.raw()).cm)?, handle)
        };
        let name = socket_address(&name)
            .ok_or(FabricError { call: "fi_getname", code: libc::EAFNOSUPPORT })?;
        let socket = Socket::find(name, None, true).inspect(Socket::outlive_clients);
        self.doors.push((socket, handle));
        Ok((name.ip(), name.port()).into())
    }

    /// Whether a connection waits to be accepted.
    pub fn is_knocked_at(&self) -> bool {
        self.doors.iter().flat_map(|(socket, _)| socket).any(Socket::is_readable)
    }

    fn connection(&self, info: &Info) -> Result<Endpoint> {
        let parents = vec![self.receiver.clone() as Parent, self.events.clone()];
        let endpoint = Endpoint::open(&self.domain, info, &self.cq, parents)?;
        endpoint.handle.bind("fi_ep_bind", &self.events.handle, 0)?;
        endpoint.handle.bind("fi_ep_bind", &self.receiver.handle, 0)?;
        endpoint.enable()
    }

    /// Starts to connect. The outcome is an event.
    pub fn connect(&self, from: SocketAddr, to: SocketAddr, data: &[u8]) -> Result<Endpoint> {
        let _until_claimed = fork::delay();
        let mut endpoint = self.connection(&self.domain.info.with_socket(from)?)?;
        let (ep, name) = (endpoint.handle.raw(), SocketAddrAny::from(to));
        // SAFETY: the name is a whole socket address, and it and the data are copied.
        let status = control_path(|| unsafe {
            call!((*ep).cm, connect(ep, name.as_ptr().cast(), data.as_ptr().cast(), data.len()))
        });
        check("fi_connect", status)?;
        let local = socket_address(&endpoint.name()?);
        endpoint.socket = local.and_then(|local| Socket::find(local, Some(to), true));
        Ok(endpoint)
    }

    pub fn accept(&self, request: Info) -> Result<Endpoint> {
        let _until_claimed = fork::delay();
        // SAFETY: the description is ours alone. The provider leaves the shared context out of it.
        unsafe { (*(*request.raw()).ep_attr).rx_ctx_cnt = usize::MAX };
        let mut endpoint = self.connection(&request)?;
        let (ep, local) = (endpoint.handle.raw(), socket_address(&endpoint.name()?));
        endpoint.socket = local.and_then(|local| Socket::find(local, request.caller(), false));
        // SAFETY: the endpoint was made from a connection request.
        let status = control_path(|| unsafe { call!((*ep).cm, accept(ep, ptr::null(), 0)) });
        check("fi_accept", status)?;
        Ok(endpoint)
    }

    pub fn reject(&self, request: Info) {
        let Some(pep) = self.doors.first().map(|(_, handle)| handle.raw()) else { return };
        // SAFETY: the request has not been answered, and it alone names the connection.
        unsafe { call!((*pep).cm, reject(pep, (*request.raw()).handle, ptr::null(), 0)) };
    }
}
