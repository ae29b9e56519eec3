//! Completion queues, and the event queues on which connections are made and lost.

use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use rustix::event::{PollFd, PollFlags};

use super::domain::Domain;
use super::handle::{FabricError, Handle, Result, describe, text};
use super::info::Info;
use crate::sys::libfabric::*;

const ERROR_WAITING: isize = -(FI_EAVAIL as isize);
const TRIALS: u8 = 32;
const PROVEN: u8 = u8::MAX;

fn wait_descriptor<T>(queue: &Handle<T>) -> Option<RawFd> {
    let mut fd: RawFd = -1;
    // SAFETY: for a queue opened with `FI_WAIT_FD` this command writes one descriptor.
    unsafe { queue.control("fi_control", FI_GETWAIT as _, ptr::from_mut(&mut fd).cast()) }.ok()?;
    Some(fd)
}

/// Why an operation failed.
pub(crate) struct Failure {
    pub code: i32,
    /// `prov_errno`, or zero.
    pub provider_code: i32,
    /// `provider_code` shows a network loss, whatever `code` suggests.
    pub is_loss: bool,
    pub reason: String,
}

impl From<FabricError> for Failure {
    fn from(error: FabricError) -> Self {
        Self { code: error.code, provider_code: 0, is_loss: false, reason: error.to_string() }
    }
}

/// One completion queue entry.
pub(crate) struct Completion {
    /// The address of the operation's context.
    pub context: usize,
    /// The bytes received.
    pub result: std::result::Result<usize, Failure>,
}

pub(crate) struct CompletionQueue {
    pub(super) handle: Handle<fid_cq>,
    fd: Option<RawFd>,
    /// Some cxi releases, regardless of version number, give a descriptor that is always readable.
    /// This counts down each time it is readable right after arming, and is `PROVEN` once it is
    /// not.
    trials: AtomicU8,
    domain: Arc<Domain>,
}

impl CompletionQueue {
    /// Opens the queue with a wait descriptor, if the provider supports one.
    pub fn open(domain: &Arc<Domain>, size: usize) -> Result<Arc<Self>> {
        let parent = domain.handle.raw();
        let open = |wait_obj| {
            let mut attributes = Padded::<fi_cq_attr>::default();
            attributes.record =
                fi_cq_attr { size, format: FI_CQ_FORMAT_DATA, wait_obj, ..attributes.record };
            // SAFETY: the domain is open, and we keep it so.
            unsafe {
                Handle::open("fi_cq_open", |out| {
                    call!(
                        (*parent).ops,
                        cq_open(parent, &mut attributes.record, out, ptr::null_mut())
                    )
                })
            }
        };
        let (fd, handle) = match open(FI_WAIT_FD) {
            Ok(handle) => (wait_descriptor(&handle), handle),
            Err(_) => (None, open(FI_WAIT_NONE)?),
        };
        let trials = AtomicU8::new(TRIALS);
        Ok(Arc::new(Self { handle, fd, trials, domain: domain.clone() }))
    }

    /// Progresses the provider and passes a bounded batch of completions to `each`. Gives the count.
    pub fn poll(&self, mut each: impl FnMut(Completion)) -> usize {
        let cq = self.handle.raw();
        let mut entries = [MaybeUninit::<fi_cq_data_entry>::uninit(); 128];
        // SAFETY: the array has room for that many entries of the queue's format.
        let status =
            unsafe { call!((*cq).ops, read(cq, entries.as_mut_ptr().cast(), entries.len())) };
        if status == ERROR_WAITING {
            return self.read_error().map(each).into_iter().count();
        }
        let count = usize::try_from(status).unwrap_or(0);
        for entry in entries.iter().take(count) {
            // SAFETY: the provider filled in `count` entries.
            let entry = unsafe { entry.assume_init_ref() };
            each(Completion { context: entry.op_context as usize, result: Ok(entry.len) });
        }
        count
    }

    #[cold]
    fn read_error(&self) -> Option<Completion> {
        let cq = self.handle.raw();
        let (mut entry, mut message) = (Padded::<fi_cq_err_entry>::default(), [0; 256]);
        let entry = &mut entry.record;
        // SAFETY: the entry has room for any release's fields, and its error data is passed back
        // before the next read. The provider's text ends in a NUL.
        let detail = unsafe {
            if call!((*cq).ops, readerr(cq, entry, 0)) != 1 {
                return None;
            }
            let explain = (*(*cq).ops).strerror.filter(|_| entry.prov_errno != 0);
            explain.map(|explain| {
                text(explain(
                    cq,
                    entry.prov_errno,
                    entry.err_data,
                    message.as_mut_ptr(),
                    message.len() - 1,
                ))
            })
        };
        let (codes, code) = (self.domain.profile.error_codes, entry.prov_errno);
        let known = codes.iter().find(|known| known.code == code);
        let reason = match (detail, known.map(|known| known.meaning)) {
            (None, _) => describe(entry.err),
            (Some(detail), _) if codes.is_empty() => format!("{}: {detail}", describe(entry.err)),
            (_, Some(meaning)) => format!("{}: {meaning}", describe(entry.err)),
            (_, None) => format!("{}: the NIC's return code is {code}", describe(entry.err)),
        };
        let is_loss = !codes.is_empty() && code != 0 && known.is_none_or(|known| !known.is_refusal);
        let failure = Failure { code: entry.err, provider_code: code, is_loss, reason };
        Some(Completion { context: entry.op_context as usize, result: Err(failure) })
    }

    pub fn can_wait(&self) -> bool {
        self.fd.is_some() && self.trials.load(Relaxed) > 0
    }

    /// Whether the wait descriptor is known to work: it has been seen not readable.
    pub fn is_proven(&self) -> bool {
        self.trials.load(Relaxed) == PROVEN
    }

    /// The descriptor that signals the next completion, or `None` if one may be waiting already.
    pub fn arm(&self) -> Option<RawFd> {
        let fd = self.fd.filter(|_| self.can_wait() && self.domain.try_wait(&self.handle))?;
        let trials = self.trials.load(Relaxed);
        if trials != PROVEN {
            // SAFETY: the descriptor lasts as long as the queue.
            let mut watch =
                [PollFd::from_borrowed_fd(unsafe { BorrowedFd::borrow_raw(fd) }, PollFlags::IN)];
            let is_quiet = rustix::event::poll(&mut watch, Some(&Default::default())) == Ok(0);
            self.trials.store(if is_quiet { PROVEN } else { trials - 1 }, Relaxed);
            return is_quiet.then_some(fd);
        }
        Some(fd)
    }
}

/// A connection event. Endpoints are identified by [`super::Endpoint::id`].
pub(crate) enum Connection {
    Requested { request: Info, data: Vec<u8> },
    Made { endpoint: usize },
    Lost { endpoint: usize, code: i32, reason: String },
}

pub(crate) struct EventQueue {
    pub(super) handle: Handle<fid_eq>,
    fd: Option<RawFd>,
    domain: Arc<Domain>,
}

impl EventQueue {
    pub fn open(domain: &Arc<Domain>) -> Result<Arc<Self>> {
        let mut attributes = Padded::<fi_eq_attr>::default();
        attributes.record.wait_obj = FI_WAIT_FD;
        let parent = domain.fabric.raw();
        // SAFETY: the fabric is open, and the domain keeps it so.
        let handle = unsafe {
            Handle::open("fi_eq_open", |out| {
                call!((*parent).ops, eq_open(parent, &mut attributes.record, out, ptr::null_mut()))
            })?
        };
        Ok(Arc::new(Self { fd: wait_descriptor(&handle), handle, domain: domain.clone() }))
    }

    pub fn poll(&self) -> Option<Connection> {
        #[repr(C)]
        struct CmEntry {
            endpoint: *mut fid,
            request: *mut fi_info,
            data: [u8; 256],
        }
        let (eq, mut kind) = (self.handle.raw(), 0);
        let mut entry =
            CmEntry { endpoint: ptr::null_mut(), request: ptr::null_mut(), data: [0; 256] };
        // SAFETY: `CmEntry` is an `fi_eq_cm_entry` with room for the most connection data there is.
        let status = unsafe {
            call!(
                (*eq).ops,
                read(eq, &mut kind, ptr::from_mut(&mut entry).cast(), size_of::<CmEntry>(), 0)
            )
        };
        if status == ERROR_WAITING {
            let mut error = Padded::<fi_eq_err_entry>::default();
            // SAFETY: the entry has room for any release's fields.
            let status = unsafe { call!((*eq).ops, readerr(eq, &mut error.record, 0)) };
            let (endpoint, code) = (error.record.fid as usize, error.record.err.abs());
            return (status > 0).then(|| Connection::Lost {
                endpoint,
                code,
                reason: describe(code),
            });
        }
        let data_len = usize::try_from(status).ok()?.saturating_sub(size_of::<fi_eq_cm_entry>());
        let endpoint = entry.endpoint as usize;
        match kind {
            FI_CONNREQ => Some(Connection::Requested {
                // SAFETY: the reader of a connection request owns its `fi_info`.
                request: unsafe { Info::adopt(self.domain.info.library, entry.request) }?,
                data: entry.data.get(..data_len)?.to_vec(),
            }),
            FI_CONNECTED => Some(Connection::Made { endpoint }),
            FI_SHUTDOWN => Some(Connection::Lost {
                endpoint,
                code: libc::ECONNRESET,
                reason: "the connection was closed".into(),
            }),
            _ => None,
        }
    }

    /// The descriptor that signals the next event, or `None` if one may be waiting already.
    pub fn arm(&self) -> Option<RawFd> {
        self.fd.filter(|_| self.domain.try_wait(&self.handle))
    }
}
