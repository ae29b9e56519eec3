//! The kernel that moves many small pieces between their places and one contiguous buffer.

use std::collections::VecDeque;
use std::sync::Once;

use super::driver::{CopyKind, Driver, Launch};
use super::error::{DeviceError, Result, warn_if_failed};
use super::host::HostAllocation;
use super::{Device, DeviceBuffer, Stream, Ticket, Timeline};
use crate::memory::Memory;

const MAX_BYTES: usize = 1 << 20;
const MAX_PIECES: usize = 16_384;
/// Longer pieces are cut, so that no group of threads holds up the launch.
const MAX_ENTRY_BYTES: usize = 2048;
const TABLE_BYTES: usize = (MAX_PIECES + MAX_BYTES / MAX_ENTRY_BYTES) * size_of::<TableRow>();
/// Enough launches in the queue to keep the GPU busy.
const TABLES: usize = 4;
/// The threads that share one entry. Both forms of the kernel have this built in.
const LANES: usize = 32;
const THREADS_PER_BLOCK: usize = 256;

/// A piece of device memory, within one chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub address: usize,
    pub len: usize,
}

/// A row of the kernel's table.
#[repr(C)]
struct TableRow {
    address: u64,
    /// Within the staging buffer.
    offset: u32,
    len: u32,
}

/// The loaded kernel and its working memory. Its owner waits for the stream before dropping it.
#[derive(Debug)]
pub(super) struct Kernel {
    module: Module,
    function: usize,
    /// The packed bytes, then the table. One serves every call, since a stream runs them in turn.
    staging: DeviceBuffer,
    /// Tables on the host, oldest first, each with the ticket of the call that last used it.
    tables: VecDeque<(HostAllocation, Ticket)>,
}

#[derive(Debug)]
struct Module {
    device: Device,
    raw: usize,
}

impl Kernel {
    /// `None`, with one warning per process, where the kernel cannot be compiled or loaded.
    pub fn load(stream: &Stream) -> Result<Option<Self>> {
        static WARNING: Once = Once::new();
        let device = stream.device();
        device.enter(|driver| {
            let loaded = driver.kernel_image(device.ordinal()).and_then(|image| {
                // SAFETY: the image is the driver's own.
                unsafe { driver.load_module(image) }.map_err(|error| error.to_string())
            });
            let raw = match loaded {
                Ok(raw) => raw,
                Err(reason) => {
                    WARNING.call_once(|| {
                        tracing::warn!(
                            "small pieces of GPU memory are copied one by one, which is slow: \
                             {reason}; {}",
                            device.runtime().how_to_get_a_compiler()
                        );
                    });
                    return Ok(None);
                }
            };
            let module = Module { device: device.clone(), raw };
            // SAFETY: the module is live.
            let function = unsafe { driver.function(module.raw, c"move_pieces") }?;
            let staging = DeviceBuffer::on(stream.clone(), MAX_BYTES + TABLE_BYTES)?;
            let table = |_| Ok((HostAllocation::new(device, TABLE_BYTES)?, Ticket::default()));
            let tables = (0..TABLES).map(table).collect::<Result<_>>()?;
            Ok(Some(Self { module, function, staging, tables }))
        })
    }

    pub fn has_free_table(&self, timeline: &Timeline) -> bool {
        self.tables.front().is_some_and(|&(_, ticket)| timeline.has_passed(ticket))
    }

    /// Queues the move of `pieces`, which hold `total` bytes and at least one, and marks its end.
    ///
    /// # Safety
    ///
    /// As for `Copier::gather`. After an error, the stream must be waited for before the next call.
    pub unsafe fn run(
        &mut self,
        driver: &dyn Driver,
        timeline: &mut Timeline,
        direction: CopyKind,
        host: usize,
        pieces: &[Extent],
        total: usize,
    ) -> Result<Ticket> {
        if total > MAX_BYTES || pieces.len() > MAX_PIECES {
            return Err(DeviceError::invalid(format!(
                "{} pieces with {total} bytes exceed a copy's limit of {MAX_PIECES} with {MAX_BYTES}",
                pieces.len()
            )));
        }
        let table = self.free_table(timeline)?;
        // SAFETY: the GPU is done with this table, and the limits above make the entries fit.
        let count = unsafe { write_entries(table as *mut TableRow, pieces) };

        let (stream, packed) = (timeline.stream().handle(), self.staging.address());
        let (device_table, gather) = (packed + MAX_BYTES, direction == CopyKind::ToHost);
        let launch = Launch {
            function: self.function,
            blocks: (count * LANES).div_ceil(THREADS_PER_BLOCK) as u32,
            threads: THREADS_PER_BLOCK as u32,
            arguments: [device_table as u64, count as u64, packed as u64, gather.into()],
        };
        // SAFETY: the caller vouches for the pieces and the host range; the rest is ours.
        unsafe {
            driver.copy(
                stream,
                CopyKind::ToDevice,
                device_table,
                table,
                count * size_of::<TableRow>(),
            )?;
            if gather {
                driver.launch(stream, launch)?;
                driver.copy(stream, direction, host, packed, total)?;
            } else {
                driver.copy(stream, direction, packed, host, total)?;
                driver.launch(stream, launch)?;
            }
        }
        let ticket = timeline.mark_with(driver)?;
        if let Some((_, busy_until)) = self.tables.back_mut() {
            *busy_until = ticket;
        }
        Ok(ticket)
    }

    /// Puts a table that the GPU has finished with, or a new one, last in the queue.
    fn free_table(&mut self, timeline: &Timeline) -> Result<usize> {
        let oldest_is_free = self.has_free_table(timeline);
        let table = match oldest_is_free.then(|| self.tables.pop_front()).flatten() {
            Some((table, _)) => table,
            None => HostAllocation::new(&self.module.device, TABLE_BYTES)?,
        };
        let address = table.address();
        self.tables.push_back((table, timeline.latest()));
        Ok(address)
    }
}

/// Returns the number of entries.
///
/// # Safety
///
/// `table` must have room for them.
unsafe fn write_entries(table: *mut TableRow, pieces: &[Extent]) -> usize {
    let (mut count, mut offset) = (0, 0);
    for piece in pieces {
        for start in (0..piece.len).step_by(MAX_ENTRY_BYTES) {
            let len = MAX_ENTRY_BYTES.min(piece.len - start) as u32;
            let entry = TableRow { address: (piece.address + start) as u64, offset, len };
            // SAFETY: the caller's promise.
            unsafe { table.add(count).write(entry) };
            count += 1;
            offset += len;
        }
    }
    count
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: the module is ours, and its owner has waited for the stream.
        let result = self.device.enter(|driver| unsafe { driver.unload_module(self.raw) });
        warn_if_failed("unload the copy kernel", result);
    }
}
