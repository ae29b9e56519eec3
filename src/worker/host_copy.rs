//! Copies that the CPU makes in the application's memory.
//!
//! Any of them can wait for a page for seconds. So a worker only queues them, and whoever runs the worker
//! lets go of it for each copy. If one does wait, another thread goes on with the worker.

use std::collections::VecDeque;

use super::staging::{Copied, CopyOwner, CopyRequest};
use crate::device::{Extent, Packing};
use crate::error::Error;
use crate::rail::{CpuCopy, Fault, Token};
use crate::sys::checked_copy::{self, CheckedCopier};
use crate::sys::maps::Protection;
use crate::sys::scatter;
use crate::wire::{UNREADABLE_PAGE, UNWRITABLE_PAGE};

/// About a window of messages.
const SPARE_COPIES: usize = 16;

/// The error for a local page that cannot be accessed.
pub(super) fn bad_page(packing: Packing) -> Error {
    Error::InvalidArgument(match packing {
        Packing::Gather => format!("some of the local memory cannot be read: {UNREADABLE_PAGE}"),
        Packing::Scatter => {
            format!("some of the local memory cannot be written: {UNWRITABLE_PAGE}")
        }
    })
}

/// The error for a checked copy of local memory.
pub(crate) fn copy_failed(error: std::io::Error, packing: Packing) -> Error {
    match checked_copy::is_bad_page(&error) {
        true => bad_page(packing),
        false => Error::system("copy memory that is mapped from a file")(error),
    }
}

/// A copy between registered memory and the tail of a message. It is boxed and reused.
#[derive(Default)]
pub(super) struct StagedCopy {
    copy_request: Option<CopyRequest>,
    offset: usize,
    extents: Vec<Extent>,
    /// Present where touching a page could raise a signal.
    checked: Option<CheckedCopier>,
    error: Option<Error>,
}

impl StagedCopy {
    fn run(&mut self) {
        let Some(CopyRequest { packing, buffer, .. }) = &mut self.copy_request else { return };
        let pieces = self.extents.iter().map(|extent| (extent.address, extent.len));
        let (packed, gathers) =
            (&mut buffer.bytes_mut()[self.offset..], *packing == Packing::Gather);
        // SAFETY: what was promised to `push_staged`.
        let result = unsafe {
            match &mut self.checked {
                Some(checked) => checked.copy(pieces, packed, gathers),
                None if gathers => return scatter::gather(pieces, packed),
                None => return scatter::scatter(packed, pieces),
            }
        };
        self.error = result.err().map(|error| copy_failed(error, *packing));
    }

    /// The remote initiator whose bytes it writes to our memory.
    fn writer(&self) -> Option<u64> {
        match self.copy_request.as_ref()? {
            CopyRequest {
                owner: CopyOwner::Target { initiator, .. },
                packing: Packing::Scatter,
                ..
            } => Some(*initiator),
            _ => None,
        }
    }
}

enum Queued {
    Staged(Box<StagedCopy>),
    Rma(Token, CpuCopy),
}

pub(super) enum Finished {
    Staged(Box<StagedCopy>),
    Rma(Token, Result<(), Fault>),
}

/// A copy that has been taken from its worker, which has to be given its result.
#[must_use]
pub(crate) struct HostCopy(Queued);

pub(crate) struct HostCopyResult(pub(super) Finished);

impl HostCopy {
    #[inline]
    pub fn run(self) -> HostCopyResult {
        HostCopyResult(match self.0 {
            Queued::Staged(mut copy) => {
                copy.run();
                Finished::Staged(copy)
            }
            Queued::Rma(token, copy) => Finished::Rma(token, copy()),
        })
    }
}

#[derive(Default)]
pub(super) struct HostCopies {
    waiting: VecDeque<Queued>,
    /// How many have been taken, and have no result yet.
    running: usize,
    /// The remote initiator of each write that waits or runs.
    writers: Vec<u64>,
    #[allow(clippy::vec_box, reason = "the boxes pass between threads")]
    spare: Vec<Box<StagedCopy>>,
    spare_checked: Option<CheckedCopier>,
}

impl HostCopies {
    /// # Safety
    ///
    /// The extents stay registered until the copy has been finished or dropped, and their total is the
    /// length of the buffer after `offset`.
    pub unsafe fn push_staged(
        &mut self,
        copy_request: CopyRequest,
        offset: usize,
        protection: Protection,
        extents: &[Extent],
    ) {
        let mut copy = self.spare.pop().unwrap_or_default();
        (copy.copy_request, copy.offset) = (Some(copy_request), offset);
        copy.extents.clear();
        copy.extents.extend_from_slice(extents);
        if protection != Protection::PLAIN {
            copy.checked = Some(self.spare_checked.take().unwrap_or_default());
        }
        self.writers.extend(copy.writer());
        self.waiting.push_back(Queued::Staged(copy));
    }

    pub fn push_rma(&mut self, token: Token, copy: CpuCopy) {
        self.waiting.push_back(Queued::Rma(token, copy));
    }

    #[inline]
    pub fn take(&mut self) -> Option<HostCopy> {
        let copy = self.waiting.pop_front()?;
        self.running += 1;
        Some(HostCopy(copy))
    }

    #[inline]
    pub fn on_rma_finished(&mut self) {
        self.running -= 1;
    }

    pub fn on_staged_finished(&mut self, mut copy: Box<StagedCopy>) -> Option<Copied> {
        self.running -= 1;
        if let Some(place) =
            copy.writer().and_then(|id| self.writers.iter().position(|&it| it == id))
        {
            self.writers.swap_remove(place);
        }
        if copy.checked.is_some() {
            self.spare_checked = copy.checked.take();
        }
        let copied = Copied { copy_request: copy.copy_request.take()?, error: copy.error.take() };
        if self.spare.len() < SPARE_COPIES {
            self.spare.push(copy);
        }
        Some(copied)
    }

    pub fn is_idle(&self) -> bool {
        self.running == 0 && self.waiting.is_empty()
    }

    pub fn writes_for(&self, initiator: u64) -> bool {
        self.writers.contains(&initiator)
    }

    pub fn drop_waiting(&mut self) {
        self.waiting.clear();
    }
}
