//! Endpoints of each kind, and posting on them.

use std::any::Any;
use std::ptr;
use std::sync::Arc;

use super::domain::{AddressVector, Domain, MAX_NAME};
use super::handle::{Handle, Result, check};
use super::info::Info;
use super::queue::CompletionQueue;
use crate::sys::fork::{self, Delay};
use crate::sys::libfabric::*;
use crate::sys::tcp::Socket;

/// The most pieces that any provider takes in one operation.
pub(crate) const MAX_IOV: usize = 4;

/// Scratch space that the provider owns while an operation is in flight.
pub(crate) type Context = [u64; 8];

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Opcode {
    #[default]
    Send,
    /// The tag is `Request::key`.
    TaggedSend,
    Read,
    Write,
}

/// One work request, as plain numbers.
#[derive(Clone, Copy, Default)]
pub(crate) struct Request {
    pub opcode: Opcode,
    pub pieces: usize,
    pub local: [usize; MAX_IOV],
    pub remote: [u64; MAX_IOV],
    pub len: [usize; MAX_IOV],
    /// The MR descriptor that covers all the local pieces.
    pub descriptor: usize,
    pub key: u64,
}

impl Request {
    /// Takes the pieces as local address, remote address and length.
    #[inline]
    pub fn set_rma(
        &mut self,
        opcode: Opcode,
        descriptor: usize,
        key: u64,
        pieces: impl Iterator<Item = (usize, u64, usize)>,
    ) {
        (self.opcode, self.descriptor, self.key, self.pieces) = (opcode, descriptor, key, 0);
        for (index, piece) in pieces.take(MAX_IOV).enumerate() {
            (self.local[index], self.remote[index], self.len[index]) = piece;
            self.pieces = index + 1;
        }
    }
}

pub(super) type Parent = Arc<dyn Any + Send + Sync>;

pub(crate) struct Endpoint {
    /// A connection's socket, if it was found. Drops before the handle closes the descriptor.
    pub socket: Option<Socket>,
    pub(super) handle: Handle<fid_ep>,
    /// Delays forks, so that no child inherits the socket after its claim ends and before it closes.
    closing: Option<Delay>,
    _parents: Vec<Parent>,
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.closing = Some(fork::delay());
    }
}

impl Endpoint {
    pub(super) fn open(
        domain: &Arc<Domain>,
        info: &Info,
        cq: &Arc<CompletionQueue>,
        mut parents: Vec<Parent>,
    ) -> Result<Self> {
        let parent = domain.handle.raw();
        // SAFETY: the domain is open, and we keep it so.
        let handle = unsafe {
            Handle::open("fi_endpoint", |out| {
                call!((*parent).ops, endpoint(parent, info.raw(), out, ptr::null_mut()))
            })?
        };
        parents.extend([cq.clone() as Parent, domain.clone()]);
        let endpoint = Self { socket: None, handle, closing: None, _parents: parents };
        endpoint.handle.bind("fi_ep_bind", &cq.handle, (FI_TRANSMIT | FI_RECV).into())?;
        Ok(endpoint)
    }

    pub(super) fn enable(self) -> Result<Self> {
        // SAFETY: the command takes no argument.
        unsafe { self.handle.control("fi_enable", FI_ENABLE as _, ptr::null_mut()) }?;
        Ok(self)
    }

    /// An endpoint that reaches every address in `av`.
    pub fn datagram(
        domain: &Arc<Domain>,
        info: &Info,
        cq: &Arc<CompletionQueue>,
        av: &Arc<AddressVector>,
    ) -> Result<Self> {
        let endpoint = Self::open(domain, info, cq, vec![av.clone()])?;
        endpoint.handle.bind("fi_ep_bind", &av.handle, 0)?;
        endpoint.enable()
    }

    /// A datagram endpoint that only initiates operations.
    pub fn sender(
        domain: &Arc<Domain>,
        cq: &Arc<CompletionQueue>,
        av: &Arc<AddressVector>,
    ) -> Result<Self> {
        let narrowed =
            domain.profile.costly_receivers.then(|| domain.info.for_sending()).transpose()?;
        let endpoint = Self::datagram(domain, narrowed.as_ref().unwrap_or(&domain.info), cq, av)?;
        if let Some(rnr) = &domain.profile.rnr {
            // The provider would spin during RNR retries, so we disable them and retry ourselves.
            let mut no_time = 0u64;
            let mut value = fi_fid_var { name: rnr.retry_time, val: (&raw mut no_time).cast() };
            // SAFETY: the command takes such a record, and that value is a 64-bit number.
            unsafe {
                endpoint.handle.control("fi_set_val", FI_SET_VAL as _, (&raw mut value).cast())
            }?;
        }
        Ok(endpoint)
    }

    /// A receive queue for connections to share.
    pub fn shared_receiver(domain: &Arc<Domain>, cq: &Arc<CompletionQueue>) -> Result<Self> {
        let parent = domain.handle.raw();
        // SAFETY: the domain is open, and we keep it so.
        let handle = unsafe {
            let attributes = (*domain.info.raw()).rx_attr;
            Handle::open("fi_srx_context", |out| {
                call!((*parent).ops, srx_ctx(parent, attributes, out, ptr::null_mut()))
            })?
        };
        // This binding serves only for the completions of cancelled receives.
        handle.bind("fi_ep_bind", &cq.handle, FI_RECV.into())?;
        Ok(Self { socket: None, handle, closing: None, _parents: vec![cq.clone(), domain.clone()] })
    }

    pub fn id(&self) -> usize {
        self.handle.fid() as usize
    }

    pub fn name(&self) -> Result<Vec<u8>> {
        // SAFETY: the endpoint is open, and the table is its own.
        unsafe { name_of(&self.handle, (*self.handle.raw()).cm) }
    }

    /// Posts a tagged receive, or an untagged one if `tag` is `None`.
    ///
    /// # Safety
    ///
    /// The provider owns the buffer and the context until the completion or the endpoint's close.
    pub unsafe fn receive(
        &self,
        address: usize,
        len: usize,
        descriptor: usize,
        tag: Option<u64>,
        context: *mut Context,
    ) -> Result<()> {
        let ep = self.handle.raw();
        let (buffer, desc, context) = (address as *mut _, descriptor as *mut _, context.cast());
        // SAFETY: the caller's promise.
        let status = unsafe {
            match tag {
                None => call!((*ep).msg, recv(ep, buffer, len, desc, u64::MAX, context)),
                Some(tag) => {
                    call!((*ep).tagged, recv(ep, buffer, len, desc, u64::MAX, tag, 0, context))
                }
            }
        };
        check("fi_recv", status).map(drop)
    }

    /// Ends the receive with an error, unless a message has begun to arrive in it.
    pub fn cancel(&self, context: *mut Context) {
        // SAFETY: the endpoint is open, and the context is only compared.
        unsafe { call!((*self.handle.raw()).ops, cancel(self.handle.fid(), context.cast())) };
    }

    /// Posts `request`. With `more` (`FI_MORE`), it may wait until a post without `more` is accepted.
    ///
    /// # Safety
    ///
    /// The local pieces stay registered, and the provider owns them and the context, until the
    /// completion or the endpoint's close.
    pub unsafe fn post(
        &self,
        request: &Request,
        to: fi_addr_t,
        context: *mut Context,
        more: bool,
    ) -> Result<()> {
        let ep = self.handle.raw();
        let local: [_; MAX_IOV] = std::array::from_fn(|i| libc::iovec {
            iov_base: request.local[i] as *mut _,
            iov_len: request.len[i],
        });
        let remote: [_; MAX_IOV] = std::array::from_fn(|i| fi_rma_iov {
            addr: request.remote[i],
            len: request.len[i],
            key: request.key,
        });
        let mut descriptors = [request.descriptor as *mut _; MAX_IOV];
        let (msg_iov, desc, iov_count) =
            (local.as_ptr(), descriptors.as_mut_ptr(), request.pieces.min(MAX_IOV));
        let context = context.cast();
        let rma = fi_msg_rma {
            msg_iov,
            desc,
            iov_count,
            addr: to,
            rma_iov: remote.as_ptr(),
            rma_iov_count: iov_count,
            context,
            data: 0,
        };
        let flags = u64::from(FI_COMPLETION | if more { FI_MORE } else { 0 });
        // SAFETY: the caller's promise. The provider copies the lists before it returns.
        unsafe {
            match request.opcode {
                Opcode::Send => {
                    let message = fi_msg { msg_iov, desc, iov_count, addr: to, context, data: 0 };
                    check("fi_sendmsg", call!((*ep).msg, sendmsg(ep, &message, flags)))
                }
                Opcode::TaggedSend => {
                    let (tag, ignore, data) = (request.key, 0, 0);
                    let message = fi_msg_tagged {
                        msg_iov,
                        desc,
                        iov_count,
                        addr: to,
                        tag,
                        ignore,
                        context,
                        data,
                    };
                    check("fi_tsendmsg", call!((*ep).tagged, sendmsg(ep, &message, flags)))
                }
                Opcode::Read => check("fi_readmsg", call!((*ep).rma, readmsg(ep, &rma, flags))),
                Opcode::Write => check(
                    "fi_writemsg",
                    call!((*ep).rma, writemsg(ep, &rma, flags | u64::from(FI_DELIVERY_COMPLETE))),
                ),
            }
        }
        .map(drop)
    }
}

/// # Safety
///
/// `table` belongs to `endpoint`.
pub(super) unsafe fn name_of<T>(endpoint: &Handle<T>, table: *mut fi_ops_cm) -> Result<Vec<u8>> {
    let (mut name, mut len) = (vec![0; MAX_NAME], MAX_NAME);
    // SAFETY: the caller's promise; at most `len` bytes are written.
    check("fi_getname", unsafe {
        call!(table, getname(endpoint.fid(), name.as_mut_ptr().cast(), &mut len))
    })?;
    name.truncate(len);
    Ok(name)
}
