//! Moves whole transfers from GPU memory to GPU memory, on a stream of its own.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::driver::{CopyKind, Driver, Launch};
use super::error::{DeviceError, Result, warn_if_failed};
use super::host::HostAllocation;
use super::module::{LANES, Module, THREADS_PER_BLOCK};
use super::table::{Slabs, Table};
use super::{Stream, Ticket, Timeline};
use crate::sys::logging;

const UPLOADS: usize = 4;
/// A whole number of rows.
const UPLOAD_WORDS: usize = 63 << 10;
/// Enough threads to keep memory busy, on a part of the GPU, so that the model keeps the rest.
const MAX_BLOCKS: u64 = 256;
/// The bounds of a tile: the bytes that a group of GPU threads copies between two table searches.
const TILES: Range<u64> = 512..16 << 10;

/// A mover's kernel and table memory. Other threads prepare them, since that can block.
#[derive(Debug)]
pub(crate) struct MoverResources {
    stream: Stream,
    kernel: OnceLock<Option<Module>>,
    slabs: Slabs,
}

impl MoverResources {
    /// Loads the kernel. Compiling it can take a second.
    pub fn load_kernel(&self) {
        self.kernel.get_or_init(|| {
            Module::load(self.stream.device(), c"move_legs").unwrap_or_else(|error| {
                logging::warn!("small pieces of GPU memory are copied one by one: {error}");
                None
            })
        });
    }

    /// Allocates room for a table. Dropping the result frees old slabs, which waits for every
    /// stream.
    pub fn grow(&self, words: usize) -> Result<impl Send + use<>> {
        self.slabs.grow(&self.stream, words)
    }
}

/// Queues GPU-to-GPU copies. No call blocks unless it fails, and after an error no copy is in
/// flight.
#[derive(Debug)]
pub(crate) struct Mover {
    pub resources: Arc<MoverResources>,
    /// Pinned buffers, oldest first, each with the ticket of the copy that last used it.
    uploads: VecDeque<(HostAllocation, Ticket)>,
    timeline: Timeline,
}

impl Mover {
    /// The mover must be the only user of the timeline's stream.
    pub fn new(timeline: Timeline) -> Result<Self> {
        let (stream, (kernel, slabs)) = (timeline.stream().clone(), Default::default());
        let upload = |_| {
            let buffer = HostAllocation::new(stream.device(), UPLOAD_WORDS * size_of::<u64>())?;
            Ok((buffer, Ticket::default()))
        };
        let uploads = (0..UPLOADS).map(upload).collect::<Result<_>>()?;
        let resources = Arc::new(MoverResources { stream, kernel, slabs });
        if resources.stream.device().has_compiled_kernel() {
            resources.load_kernel();
            resources.grow(0)?;
        }
        Ok(Self { resources, uploads, timeline })
    }

    /// Whether the kernel loaded, or `None` before the first attempt has ended.
    pub fn has_kernel(&self) -> Option<bool> {
        self.resources.kernel.get().map(Option::is_some)
    }

    pub fn take_table(&self, words: usize) -> Option<Table> {
        self.resources.slabs.take(words)
    }

    /// Uploads as much more of a table as the free buffers hold. `fill` gets the index of a word, and
    /// has to write the table's words from there on. No call begins or ends within a row.
    pub fn upload(
        &mut self,
        table: &mut Table,
        mut fill: impl FnMut(usize, &mut [u64]),
    ) -> Result<()> {
        for _ in 0..UPLOADS {
            let is_free = |(_, ticket): &&(_, Ticket)| self.timeline.has_passed(*ticket);
            let Some((buffer, _)) = self.uploads.front().filter(is_free) else { break };
            let (from, words) = (buffer.address(), UPLOAD_WORDS.min(table.missing()));
            // SAFETY: the buffer has that size, and the GPU is done with it.
            fill(table.filled, unsafe { std::slice::from_raw_parts_mut(from as *mut u64, words) });
            let [offset, len] = [table.filled, words].map(|words| words * size_of::<u64>());
            let to = table.address + offset;
            // SAFETY: the table has room for its words, and the buffer is not used before the ticket.
            self.uploads[0].1 = self.queue(|driver, stream| unsafe {
                driver.copy(stream, CopyKind::ToDevice, to, from, len)
            })?;
            self.uploads.rotate_left(1);
            table.filled += words;
            if table.is_complete() {
                break;
            }
        }
        Ok(())
    }

    /// The ticket of the next copy or launch. The ticket passes even if that call fails.
    pub fn next_ticket(&self) -> Ticket {
        self.timeline.next()
    }

    /// Has the copy engines move pieces, each given as destination, source and length.
    ///
    /// # Safety
    ///
    /// Each range lies in one chunk that this device can reach, until the ticket is done.
    pub unsafe fn copy(
        &mut self,
        mut pieces: impl Iterator<Item = (usize, usize, usize)> + Send,
    ) -> Result<Ticket> {
        self.queue(|driver, stream| {
            // SAFETY: the caller's promise.
            pieces.try_for_each(|(to, from, len)| unsafe {
                driver.copy(stream, CopyKind::WithinDevice, to, from, len)
            })
        })
    }

    /// Launches the kernel on a range of a table's bytes. With `reads`, the local side is the
    /// destination.
    ///
    /// # Safety
    ///
    /// The table belongs to this mover, is fully uploaded, and has `legs` legs that cover the
    /// range. This device can reach the table's pieces until the ticket is done.
    pub unsafe fn launch(
        &mut self,
        table: &Table,
        legs: usize,
        Range { start, end }: Range<u64>,
        reads: bool,
    ) -> Result<Ticket> {
        let groups = (THREADS_PER_BLOCK / LANES) as u64;
        let tile = ((end - start) / (MAX_BLOCKS * groups))
            .next_power_of_two()
            .clamp(TILES.start, TILES.end);
        let blocks = (end - start).div_ceil(tile * groups).min(MAX_BLOCKS) as u32;
        let arguments = [table.address as u64, legs as u64, start, end, tile, reads.into(), 0, 0];
        let function =
            self.resources.kernel.get().and_then(|kernel| Some(kernel.as_ref()?.function));
        self.queue(|driver, stream| {
            let function = function.ok_or_else(|| DeviceError::invalid("there is no kernel"))?;
            let launch = Launch { function, blocks, threads: THREADS_PER_BLOCK as u32, arguments };
            // SAFETY: the caller's promise.
            unsafe { driver.launch(stream, launch) }
        })
    }

    fn queue(
        &mut self,
        work: impl FnOnce(&dyn Driver, usize) -> Result<()> + Send,
    ) -> Result<Ticket> {
        let (timeline, stream) = (&mut self.timeline, &self.resources.stream);
        let queued = stream.device().enter(|driver| {
            // SAFETY: the stream is live.
            unsafe { driver.fence(stream.handle()) }?;
            work(driver, stream.handle())?;
            timeline.mark_with(driver)
        });
        queued.inspect_err(|_| {
            // If this fails too, the device has stopped, and so have its copies.
            warn_if_failed("finish the copies before a failed one", stream.synchronize());
            timeline.skip_next();
        })
    }

    /// Polls a ticket. The call never blocks, and is normally one load from memory.
    pub fn is_done(&mut self, ticket: Ticket) -> Result<bool> {
        self.timeline.poll(ticket)
    }

    /// Lets every ticket pass, since the stream has failed and runs nothing more.
    pub fn give_up(&mut self) {
        self.timeline.skip_next();
    }
}

impl Drop for Mover {
    fn drop(&mut self) {
        if let Err(error) = self.timeline.wait(self.timeline.latest(), Timeline::TIME_LIMIT) {
            logging::warn!("leaking a mover's buffers, which may still be in use: {error}");
            std::mem::forget((self.resources.clone(), std::mem::take(&mut self.uploads)));
        }
    }
}
