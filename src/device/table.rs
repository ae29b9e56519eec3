//! A transfer's pieces as the kernel `move_legs` reads them, and the device memory that holds them.
//!
//! A table is a list of [`TableLeg`]s, followed by their rows. A leg's bytes are those of its
//! pieces, laid end to end. A row describes one piece in three 64-bit words: the two values that
//! turn an offset in the leg's bytes into the local and the remote offset, and the offset at which
//! the piece ends.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use range_alloc::RangeAllocator;

use super::error::Result;
use super::{DeviceBuffer, Stream};
use crate::device::Memory;

const WORD: usize = size_of::<u64>();
/// Room for 170,000 pieces.
const SMALLEST_SLAB: usize = 4 << 20;

/// The pieces between one local and one remote address range.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct TableLeg {
    pub local: u64,
    pub remote: u64,
    /// The leg's range within the transfer's bytes.
    pub start: u64,
    pub end: u64,
    pub pieces: u64,
    /// The index of the table word at which the leg's rows begin. With `None`, the pieces have
    /// equal lengths, begin at `local` and `remote`, and are `gaps` apart on the two sides.
    pub rows: Option<usize>,
    pub gaps: [u64; 2],
}

impl TableLeg {
    pub const WORDS: usize = 9;

    pub fn words(self) -> [u64; Self::WORDS] {
        let Self { local, remote, start, end, pieces, rows, gaps } = self;
        let (rows, mean_len) = ((rows.unwrap_or(0) * WORD) as u64, (end - start) / pieces);
        [local, remote, start, end, rows, pieces, mean_len, gaps[0], gaps[1]]
    }
}

#[derive(Debug)]
struct Slab {
    buffer: DeviceBuffer,
    /// The free ranges, in words.
    free: Arc<Mutex<RangeAllocator<usize>>>,
}

/// The device memory for one stream's tables. Stream order makes it safe to reuse a range at once.
#[derive(Debug, Default)]
pub(super) struct Slabs(Mutex<Vec<Slab>>);

/// Device memory for one table. Dropping it makes no call into the runtime.
#[derive(Debug)]
pub(crate) struct Table {
    pub(super) address: usize,
    /// The number of words uploaded so far.
    pub(super) filled: usize,
    words: Range<usize>,
    free: Arc<Mutex<RangeAllocator<usize>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Slabs {
    pub fn take(&self, words: usize) -> Option<Table> {
        lock(&self.0).iter().find_map(|Slab { buffer, free }| {
            let words = lock(free).allocate_range(words).ok()?;
            let address = buffer.address() + words.start * WORD;
            Some(Table { address, filled: 0, words, free: free.clone() })
        })
    }

    /// Adds room for a table. Returns the idle slabs that were too small, since freeing them waits
    /// for every stream.
    pub fn grow(&self, stream: &Stream, words: usize) -> Result<Vec<DeviceBuffer>> {
        let size = (words * WORD).next_power_of_two().max(SMALLEST_SLAB);
        let buffer = DeviceBuffer::on(stream.clone(), size)?;
        let mut slabs = lock(&self.0);
        let is_spare =
            |slab: &mut Slab| slab.buffer.size() < size && Arc::strong_count(&slab.free) == 1;
        let spare = slabs.extract_if(.., is_spare).map(|slab| slab.buffer).collect();
        slabs
            .push(Slab { buffer, free: Arc::new(Mutex::new(RangeAllocator::new(0..size / WORD))) });
        Ok(spare)
    }
}

impl Table {
    pub fn is_complete(&self) -> bool {
        self.missing() == 0
    }

    /// The number of words that have yet to be uploaded.
    pub(super) fn missing(&self) -> usize {
        self.words.len() - self.filled
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        lock(&self.free).free_range(self.words.clone());
    }
}
