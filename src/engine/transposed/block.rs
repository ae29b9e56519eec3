//! What passes through one buffer at a time.

use std::sync::Arc;

use super::buffers::{self, Buffer};
use crate::device::{Device, Packing};
use crate::engine::transfer::Transfer;
use crate::error::{Error, Result};
use crate::plan::{Operation, Piece, Strided};
use crate::request::{Job, JobBuilder, LocalRegion, PeerRegion};
use crate::sys::checked_copy::CheckedCopier;
use crate::sys::maps::Protection;
use crate::sys::transpose::Matrices;
use crate::worker::copy_failed;

/// Of each part in the buffer, for the sake of vector instructions.
const ALIGNMENT: usize = 64;

struct Part {
    local: Arc<LocalRegion>,
    remote: Arc<PeerRegion>,
    items: Strided,
    /// Where it starts in the buffer.
    offset: usize,
}

/// Its parts are all on one device.
pub(super) struct Block(Vec<Part>);

pub(super) fn add(
    blocks: &mut Vec<Block>,
    local: &Arc<LocalRegion>,
    remote: &Arc<PeerRegion>,
    items: Strided,
) {
    let (device, limit) = (local.device.as_ref(), buffers::size(local.device.as_ref()));
    for items in items.split(limit) {
        let fits = |it: &&mut Block| it.device() == device && it.end() + items.bytes() <= limit;
        let block = blocks.last_mut().filter(fits);
        let offset = block.as_ref().map_or(0, |it| it.end());
        let part = Part { local: local.clone(), remote: remote.clone(), items, offset };
        match block {
            Some(block) => block.0.push(part),
            None => blocks.push(Block(vec![part])),
        }
    }
}

impl Block {
    pub fn device(&self) -> Option<&Device> {
        self.0.first()?.local.device.as_ref()
    }

    fn end(&self) -> usize {
        self.0.last().map_or(0, |it| (it.offset + it.items.bytes()).next_multiple_of(ALIGNMENT))
    }

    /// The transfer between the buffer and the peer of `whole`.
    pub(super) fn prepare(&self, whole: &Job, buffer: &Buffer) -> Result<Transfer> {
        let mut builder = JobBuilder::new(&whole.peer, whole.operation, 0);
        for Part { remote, items, offset, .. } in &self.0 {
            let piece = |(at, (remote, len)): (usize, (usize, usize))| Piece {
                local: (offset + at * len) as u64,
                remote: remote as u64,
                len: len as u64,
            };
            let regions = builder.join(&buffer.region.inner, remote)?;
            builder.extend(regions, items.remote_runs().enumerate().map(piece));
        }
        Ok(Transfer::new(buffer.region.core.clone(), builder.finish()))
    }

    /// Fills the buffer for a write, or empties it after a read.
    ///
    /// # Safety
    ///
    /// No transfer moves in the buffer, and the engine does not close during the call.
    pub(super) unsafe fn transpose(&self, operation: Operation, buffer: &mut Buffer) -> Result<()> {
        let entered = self.0.iter().take_while(|it| it.local.in_flight.enter()).count();
        let result = match entered == self.0.len() {
            // SAFETY: the caller's promise, and deregistering waits for the in-flight counts.
            true => unsafe { self.copy(operation == Operation::Write, buffer) },
            false => Err(Error::Cancelled(Job::REGION_DEREGISTERED)),
        };
        self.0[..entered].iter().for_each(|it| it.local.in_flight.exit());
        result
    }

    /// # Safety
    ///
    /// No transfer moves in the buffer, and the local regions stay registered.
    unsafe fn copy(&self, gathers: bool, buffer: &mut Buffer) -> Result<()> {
        let matrices = |it: &Part| it.items.matrices(it.local.address as usize, it.offset);
        let (address, size) = (buffer.region.address(), buffer.region.size());
        if let Some(kernel) = &buffer.kernel {
            let all: Vec<_> = self.0.iter().flat_map(matrices).collect();
            // SAFETY: the items lie in their regions, and the buffer is of their GPU.
            return Ok(unsafe { kernel.copy(&all, address, gathers) }?);
        }
        // SAFETY: the buffer is host memory whose keys no peer has.
        let bytes = unsafe { std::slice::from_raw_parts_mut(address as *mut u8, size) };
        for part in &self.0 {
            let mut checked =
                (part.local.protection != Protection::PLAIN).then(CheckedCopier::default);
            // SAFETY: the items lie in their region, which for a read was checked to be writable.
            let copy = |it: &_| unsafe { Matrices::copy(it, bytes, gathers, checked.as_mut()) };
            let packing = if gathers { Packing::Gather } else { Packing::Scatter };
            matrices(part).iter().try_for_each(copy).map_err(|it| copy_failed(it, packing))?;
        }
        Ok(())
    }
}
