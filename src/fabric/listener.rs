//! Passive endpoints, and the connection requests that arrive at them.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::Arc;

use super::domain::Domain;
use super::endpoint::name_of;
use super::handle::{FabricError, Handle, Result, check, control_path};
use super::info::{Info, socket_address};
use super::queue::{Connection, EventQueue};
use crate::sys::fork::{self, Delay};
use crate::sys::libfabric::*;
use crate::sys::tcp::Socket;

/// The fields drop in this order.
struct PassiveEndpoint {
    socket: Option<Socket>,
    handle: Handle<fid_pep>,
    /// Delays forks, so that no child inherits the socket after its claim ends and before it closes.
    closing: Option<Delay>,
    _requests: Arc<EventQueue>,
}

impl Drop for PassiveEndpoint {
    fn drop(&mut self) {
        self.closing = Some(fork::delay());
    }
}

/// A request that an endpoint of any tcp domain can accept. Dropping it rejects the connection.
pub(crate) struct ConnectionRequest {
    /// `None` once an endpoint has accepted the connection.
    pub(super) info: Option<Info>,
    pub data: Vec<u8>,
    passive: Arc<PassiveEndpoint>,
}

impl Drop for ConnectionRequest {
    fn drop(&mut self) {
        let (Some(info), pep) = (&self.info, self.passive.handle.raw()) else { return };
        // SAFETY: the request has not been answered, and it alone names the connection.
        unsafe { call!((*pep).cm, reject(pep, (*info.raw()).handle, ptr::null(), 0)) };
    }
}

pub(crate) struct Listener {
    passive: Vec<Arc<PassiveEndpoint>>,
    /// No connection is bound to this queue, so reading it does not change `errno`.
    requests: Arc<EventQueue>,
    domain: Arc<Domain>,
}

impl Listener {
    pub fn open(domain: &Arc<Domain>) -> Result<Self> {
        let requests = EventQueue::open(domain)?;
        Ok(Self { passive: Vec::new(), requests, domain: domain.clone() })
    }

    pub fn poll(&self) -> Option<ConnectionRequest> {
        // Up to libfabric 2.1, tcp reads `errno` when a client disconnects without sending
        // anything. A stale `EAGAIN` there makes it leak the socket.
        // SAFETY: `errno` is thread-local.
        unsafe { *libc::__errno_location() = 0 };
        let Connection::Requested { request, data } = self.requests.poll()? else { return None };
        Some(ConnectionRequest {
            info: Some(request),
            data,
            passive: self.passive.first()?.clone(),
        })
    }

    /// The descriptor that signals the next request, or `None` if one may be waiting already.
    pub fn arm(&self) -> Option<RawFd> {
        self.requests.arm()
    }

    /// Listens at one more address, and returns it with the bound port.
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
        let socket = Socket::find(name, None, true).inspect(Socket::set_listener_timeouts);
        let _requests = self.requests.clone();
        self.passive.push(Arc::new(PassiveEndpoint { socket, handle, closing: None, _requests }));
        Ok((name.ip(), name.port()).into())
    }

    /// Whether a connection waits to be accepted.
    pub fn has_backlog(&self) -> bool {
        self.passive.iter().flat_map(|passive| &passive.socket).any(Socket::is_readable)
    }
}
