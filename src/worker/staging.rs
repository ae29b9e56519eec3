//! Copies between registered memory and message buffers: by the CPU at once, or by a GPU later.
//!
//! A GPU's copy cannot be stopped, so it is never given up, however long it takes.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::lull::Lull;
use crate::clock::Clock;
use crate::device::{DeviceError, Extent, Packed, Packing};
use crate::error::Error;
use crate::mail::Port;
use crate::rail::{Parcel, Token};
use crate::route::{DepotSlot, LocalRegion};
use crate::sys::checked_copy::{self, CheckedCopier};
use crate::sys::maps::Protection;
use crate::sys::scatter;
use crate::wire::{UNREADABLE_PAGE, UNWRITABLE_PAGE};

/// Whose copy it is.
#[derive(Clone)]
pub(super) enum Party {
    Initiator(Token),
    /// It has entered the region's gate.
    Target {
        visitor: u64,
        epoch: u64,
        operation: u64,
        region: Arc<LocalRegion>,
    },
}

/// Where an errand's packed bytes lie.
pub(super) enum Bale {
    /// In its buffer, from this offset to the end.
    Tail(usize),
    /// Its buffer only tells of them.
    Depot(Arc<DepotSlot>),
}

pub(super) struct Errand {
    pub party: Party,
    /// The buffer is to be sent after a gather, and was received before a scatter.
    pub packing: Packing,
    pub port: Port,
    pub buffer: Parcel,
    pub bale: Bale,
}

impl Errand {
    /// The host memory that its copy touches.
    fn host(&self) -> Option<&Parcel> {
        matches!(self.bale, Bale::Tail(_)).then_some(&self.buffer)
    }
}

pub(super) struct Copied {
    pub errand: Errand,
    pub error: Option<Error>,
}

/// A GPU's copies, which end in the order of their starts. No call blocks.
pub(crate) trait GpuCopies: Send {
    fn serves(&self, region: &LocalRegion) -> bool;

    fn can_start(&self, host: Option<&Parcel>) -> bool;

    /// After an error nothing of it moves.
    ///
    /// # Safety
    ///
    /// The extents lie in a region that it serves, and `packed` has room for them. Both stay, and
    /// the packed bytes are left alone, until `poll` has given the copy's result.
    unsafe fn start(
        &mut self,
        packing: Packing,
        extents: &[Extent],
        packed: Packed,
    ) -> Result<(), DeviceError>;

    /// The result of the oldest copy, once that has ended.
    fn poll(&mut self) -> Option<Result<(), DeviceError>>;
}

struct GpuQueue {
    copies: Box<dyn GpuCopies>,
    waiting: VecDeque<(Errand, Vec<Extent>)>,
    started: VecDeque<Errand>,
    lull: Lull,
}

impl GpuQueue {
    /// Gives the result only of a copy that could not start.
    ///
    /// # Safety
    ///
    /// As for [`Staging::copy`].
    unsafe fn start(&mut self, mut errand: Errand, extents: &[Extent]) -> Option<Copied> {
        let packed = match &errand.bale {
            Bale::Tail(offset) => {
                Packed::Host(errand.buffer.bytes_mut()[*offset..].as_mut_ptr() as _)
            }
            Bale::Depot(slot) => Packed::Device(slot.address()),
        };
        // SAFETY: the caller's promise, and we hold the buffer until the copy has ended.
        match unsafe { self.copies.start(errand.packing, extents, packed) } {
            Ok(()) => self.started.push_back(errand),
            Err(error) => return Some(Copied { errand, error: Some(error.into()) }),
        }
        None
    }

    fn poll(&mut self, clock: Clock) -> Option<Copied> {
        while self.waiting.front().is_some_and(|(errand, _)| self.copies.can_start(errand.host())) {
            let (errand, extents) = self.waiting.pop_front()?;
            // SAFETY: what was promised for it as it was queued.
            if let Some(failed) = unsafe { self.start(errand, &extents) } {
                self.lull = Lull::default();
                return Some(failed);
            }
        }
        if let Some(result) = (!self.started.is_empty()).then(|| self.copies.poll()).flatten() {
            self.lull = Lull::default();
            return Some(Copied {
                errand: self.started.pop_front()?,
                error: result.err().map(Error::from),
            });
        }
        if self.errands().next().is_some() {
            self.lull.go_on(clock);
        }
        None
    }

    fn errands(&self) -> impl Iterator<Item = &Errand> {
        self.started.iter().chain(self.waiting.iter().map(|(errand, _)| errand))
    }
}

/// The error for a page of our own that cannot be had.
pub(super) fn bad_page(packing: Packing) -> Error {
    Error::InvalidArgument(match packing {
        Packing::Gather => format!("some of the local memory cannot be read: {UNREADABLE_PAGE}"),
        Packing::Scatter => {
            format!("some of the local memory cannot be written: {UNWRITABLE_PAGE}")
        }
    })
}

/// # Safety
///
/// As for [`Staging::copy`].
#[inline]
unsafe fn copy_on_host(
    checked: &mut CheckedCopier,
    packing: Packing,
    protection: Protection,
    extents: &[Extent],
    packed: &mut [u8],
) -> Result<(), Error> {
    let pieces = extents.iter().map(|extent| (extent.address, extent.len));
    let gathers = packing == Packing::Gather;
    if protection != Protection::PLAIN {
        // SAFETY: the caller's promise.
        return unsafe { checked.copy(pieces, packed, gathers) }.map_err(|error| {
            match checked_copy::is_bad_page(&error) {
                true => bad_page(packing),
                false => Error::system("copy memory that is mapped from a file")(error),
            }
        });
    }
    // SAFETY: the caller's promise.
    unsafe {
        if gathers { scatter::gather(pieces, packed) } else { scatter::scatter(packed, pieces) }
    }
    Ok(())
}

#[derive(Default)]
pub(super) struct Staging {
    gpus: Vec<GpuQueue>,
    checked: CheckedCopier,
}

impl Staging {
    pub fn equip(&mut self, copies: Box<dyn GpuCopies>) {
        let (waiting, started) = Default::default();
        self.gpus.push(GpuQueue { copies, waiting, started, lull: Lull::default() });
    }

    /// Copies between `extents` and the buffer. Gives the result if it is there at once; otherwise
    /// `poll` does.
    ///
    /// # Safety
    ///
    /// The extents lie in `region`, which stays registered until the result is given or the copy is
    /// dropped unstarted. Their total is the number of packed bytes.
    pub unsafe fn copy(
        &mut self,
        mut errand: Errand,
        region: &LocalRegion,
        extents: &[Extent],
    ) -> Option<Copied> {
        if let (false, Bale::Tail(offset)) = (region.is_gpu(), &errand.bale) {
            let packed = &mut errand.buffer.bytes_mut()[*offset..];
            // SAFETY: the caller's promise.
            let result = unsafe {
                copy_on_host(&mut self.checked, errand.packing, region.protection, extents, packed)
            };
            return Some(Copied { errand, error: result.err() });
        }
        let Some(gpu) = self.gpus.iter_mut().find(|gpu| gpu.copies.serves(region)) else {
            let error = Error::StagingForbidden("no other way to the peer is left".into());
            return Some(Copied { errand, error: Some(error) });
        };
        if gpu.waiting.is_empty() && gpu.copies.can_start(errand.host()) {
            // SAFETY: the caller's promise.
            return unsafe { gpu.start(errand, extents) };
        }
        gpu.waiting.push_back((errand, extents.to_vec()));
        None
    }

    /// The next copy that has ended.
    #[inline]
    pub fn poll(&mut self, clock: Clock) -> Option<Copied> {
        self.gpus.iter_mut().find_map(|gpu| gpu.poll(clock))
    }

    fn errands(&self) -> impl Iterator<Item = &Errand> {
        self.gpus.iter().flat_map(GpuQueue::errands)
    }

    pub fn is_idle(&self) -> bool {
        self.errands().next().is_none()
    }

    pub fn copies_for(&self, id: u64) -> bool {
        self.errands()
            .any(|errand| matches!(errand.party, Party::Target { visitor, .. } if visitor == id))
    }

    /// Whether a GPU has work, and will probably end some soon.
    pub fn expects_news(&self, now: Instant) -> bool {
        let mut busy = self.gpus.iter().filter(|gpu| gpu.errands().next().is_some());
        busy.any(|gpu| gpu.lull.is_short(now))
    }

    /// Starts no more copies.
    pub fn drop_waiting(&mut self) {
        self.gpus.iter_mut().for_each(|gpu| gpu.waiting.clear());
    }
}
