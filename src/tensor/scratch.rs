//! Checksums and copies of many boxes: by one launch on each GPU, or else by the CPU.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::access::Access;
use super::bounds::Bounds;
use super::cast::Cast;
use super::checksum;
use super::layout::Layout;
use super::view::row_major;
use crate::device::{Device, RunKernels, Runs};
use crate::error::Result;
use crate::sys::transpose::{parts, walk};

/// The bytes for one group of a GPU's threads. A chunk has to be enough for many groups, and a whole
/// model for few launches.
const CHECKSUM_ROW_BYTES: usize = 16 << 10;
const COPY_ROW_BYTES: usize = 128 << 10;

struct Gpu {
    kernels: RunKernels,
    rows: Vec<Runs>,
}

/// What one thread needs for that work. It starts empty.
#[derive(Default)]
pub(crate) struct Scratch {
    buffers: [Vec<u8>; 2],
    /// `None` for a GPU without kernels, whose bytes pass through the host.
    gpus: HashMap<Device, Option<Gpu>>,
}

impl Scratch {
    /// The sum for boxes that each lie in their shard.
    pub fn checksum<'a>(
        &mut self,
        boxes: impl IntoIterator<Item = (&'a Access, &'a Bounds)>,
    ) -> Result<u64> {
        let mut sum = 0u64;
        self.forget_rows();
        for (access, bounds) in boxes {
            let Some(rows) = self.rows_for(access)? else {
                sum = sum.wrapping_add(access.checksum(bounds, &mut self.buffers[0])?);
                continue;
            };
            let place = &access.shard.place;
            let strides = row_major(&place.whole, place.item_bytes);
            let starts = bounds.0.iter().zip(&strides).map(|(it, &stride)| it.0 * stride as usize);
            let whole =
                Other { first: starts.sum(), item_bytes: place.item_bytes, strides: &strides };
            add_rows(rows, &access.view(bounds), whole, checksum::salt(place), CHECKSUM_ROW_BYTES);
        }
        self.gpus.values_mut().flatten().try_fold(sum, |sum, Gpu { kernels, rows }| {
            // SAFETY: the rows are of shards that are borrowed, and that keep their memory alive.
            Ok(sum.wrapping_add(unsafe { kernels.checksum(rows) }?))
        })
    }

    /// Each source, its destination and its cast are as for [`Access::copy_to`].
    pub fn copy<'a>(
        &mut self,
        copies: impl IntoIterator<Item = (&'a Access, &'a Access, Option<Cast>)>,
    ) -> Result<()> {
        self.forget_rows();
        for (source, copy, cast) in copies {
            let [from, to] = [source, copy].map(|it| &it.shard.tensor.layout);
            let strides = from.dimensions.iter().fold(0, |bits, it| bits | it.1 as usize);
            let is_aligned = cast.is_none() || (from.offset | strides) % from.item_bytes == 0;
            let Some(rows) = self.rows_for(source)?.filter(|_| is_aligned) else {
                source.copy_to(copy, cast, &mut self.buffers)?;
                continue;
            };
            let strides = row_major(&to.shape(), to.item_bytes);
            let other = Other { first: to.offset, item_bytes: to.item_bytes, strides: &strides };
            add_rows(rows, from, other, cast.map_or(0, Cast::for_kernel), COPY_ROW_BYTES);
        }
        // SAFETY: the rows are of shards that are borrowed, and that keep their memory alive.
        let run = |Gpu { kernels, rows }: &mut Gpu| unsafe { kernels.copy(rows) };
        Ok(self.gpus.values_mut().flatten().try_for_each(run)?)
    }

    fn forget_rows(&mut self) {
        self.gpus.values_mut().flatten().for_each(|gpu| gpu.rows.clear());
    }

    fn rows_for(&mut self, access: &Access) -> Result<Option<&mut Vec<Runs>>> {
        let Some(device) = access.device() else { return Ok(None) };
        let gpu = match self.gpus.entry(device.clone()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                new.insert(RunKernels::load(device)?.map(|kernels| Gpu { kernels, rows: vec![] }))
            }
        };
        Ok(gpu.as_mut().map(|gpu| &mut gpu.rows))
    }
}

/// Where a view's elements lie in their whole tensor, or in their copy.
struct Other<'a> {
    first: usize,
    item_bytes: usize,
    strides: &'a [isize],
}

/// Each row has at most `limit` bytes, or one element.
fn add_rows(rows: &mut Vec<Runs>, view: &Layout, other: Other, detail: u64, limit: usize) {
    let both = view.dimensions.iter().zip(other.strides).filter(|((len, _), _)| *len > 1);
    let mut steps: Vec<_> = both.map(|(&(len, here), &there)| (len, [here, there])).collect();
    let (items, mut run) = ([view.item_bytes, other.item_bytes], 1);
    while let Some((len, _)) = steps.pop_if(|it| it.1 == items.map(|it| (it * run) as isize)) {
        run *= len;
    }
    let longest = (limit / view.item_bytes).max(1);
    let last = steps.pop_if(|_| run < longest);
    let (count, [stride, other_stride]) = last.unwrap_or((1, [0; 2]));
    for first in walk([view.offset, other.first], steps.into_iter()) {
        for (at, count) in parts(count, (longest / run).max(1)) {
            for (element, len) in parts(run, longest) {
                let [address, other] = [(0, stride), (1, other_stride)].map(|(side, stride)| {
                    first[side].wrapping_add_signed(at as isize * stride) + element * items[side]
                });
                let (count, len) = (count as u32, (len * view.item_bytes) as u32);
                rows.push(Runs { address, stride, other, other_stride, detail, count, len });
            }
        }
    }
}
