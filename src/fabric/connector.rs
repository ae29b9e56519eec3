//! Makes and accepts the connections of one domain.

use std::net::SocketAddr;
use std::ptr;
use std::sync::Arc;

use rustix::net::SocketAddrAny;

use super::domain::Domain;
use super::endpoint::{Endpoint, Parent};
use super::handle::{FabricError, Result, check, control_path};
use super::info::{Info, socket_address};
use super::listener::ConnectionRequest;
use super::queue::{CompletionQueue, EventQueue};
use crate::sys::fork;
use crate::sys::tcp::Socket;

/// Holds the queues that a domain's connections share.
pub(crate) struct Connector {
    pub receiver: Arc<Endpoint>,
    pub events: Arc<EventQueue>,
    cq: Arc<CompletionQueue>,
    domain: Arc<Domain>,
}

impl Connector {
    pub fn open(domain: &Arc<Domain>, cq: &Arc<CompletionQueue>) -> Result<Self> {
        let events = EventQueue::open(domain)?;
        let receiver = Arc::new(Endpoint::shared_receiver(domain, cq)?);
        Ok(Self { receiver, events, cq: cq.clone(), domain: domain.clone() })
    }

    fn connection(&self, info: &Info) -> Result<Endpoint> {
        let parents = vec![self.receiver.clone() as Parent, self.events.clone()];
        let endpoint = Endpoint::open(&self.domain, info, &self.cq, parents)?;
        endpoint.handle.bind("fi_ep_bind", &self.events.handle, 0)?;
        endpoint.handle.bind("fi_ep_bind", &self.receiver.handle, 0)?;
        endpoint.enable()
    }

    /// Starts to connect. The outcome arrives on the event queue.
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
        endpoint.socket.iter().for_each(Socket::limit_backoff);
        Ok(endpoint)
    }

    pub fn accept(&self, mut request: ConnectionRequest) -> Result<Endpoint> {
        let _until_claimed = fork::delay();
        let answered = FabricError { call: "fi_accept", code: libc::EALREADY };
        let info = request.info.take().ok_or(answered)?;
        // SAFETY: we own the `fi_info`. The provider omits `FI_SHARED_CONTEXT` from it.
        unsafe { (*(*info.raw()).ep_attr).rx_ctx_cnt = usize::MAX };
        let mut endpoint = self.connection(&info)?;
        let (ep, local) = (endpoint.handle.raw(), socket_address(&endpoint.name()?));
        endpoint.socket = local.and_then(|local| Socket::find(local, info.peer_address(), false));
        // SAFETY: the endpoint was made from a connection request.
        let status = control_path(|| unsafe { call!((*ep).cm, accept(ep, ptr::null(), 0)) });
        check("fi_accept", status)?;
        Ok(endpoint)
    }
}
