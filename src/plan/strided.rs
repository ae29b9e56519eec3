//! Items that two sides hold in different orders, described by strides and not one by one.
//!
//! They travel in the remote side's order, and the local side transposes them in a buffer.

use std::cmp::Reverse;

use smallvec::SmallVec;

use crate::sys::transpose::{Axis, Matrices, parts, walk};

/// Larger items are packed as quickly as they are transposed.
const LARGEST_ITEM: usize = 128;
/// Fewer items take less time one by one than the hand-over to a thread does.
const FEWEST_ITEMS: usize = 2048;
const FEWEST_ITEMS_IN_A_RUN: usize = 16;
/// A part keeps a multiple of this many bytes together on the local side, so that its cache lines
/// are used whole.
const LOCAL_RUN_BYTES: usize = 256;

/// A length, and the local and the remote stride in bytes.
pub(crate) type Step = (usize, [isize; 2]);

#[derive(Clone, Debug)]
pub(crate) struct Strided {
    /// The first item's local and remote offset.
    offsets: [usize; 2],
    item_bytes: usize,
    /// In the remote order, outermost first. No remote stride is negative.
    steps: SmallVec<[Step; 4]>,
}

impl Strided {
    /// No step is empty, and none leads outside memory.
    pub fn new(mut offsets: [usize; 2], item_bytes: usize, steps: &[Step]) -> Self {
        let mut steps: SmallVec<[Step; 4]> = steps.iter().copied().filter(|it| it.0 > 1).collect();
        for (len, strides) in steps.iter_mut().filter(|(_, [_, remote])| *remote < 0) {
            let last = |side: usize| (*len as isize - 1) * strides[side];
            offsets = [0, 1].map(|side| offsets[side].wrapping_add_signed(last(side)));
            *strides = strides.map(isize::wrapping_neg);
        }
        steps.sort_by_key(|&(_, [_, remote]): &Step| (remote != 0, Reverse(remote)));
        Self { offsets, item_bytes, steps }
    }

    /// Whether transposing is quicker than moving each item as a piece.
    pub fn is_worth_transposing(&self) -> bool {
        self.item_bytes <= LARGEST_ITEM
            && self.bytes() / self.item_bytes >= FEWEST_ITEMS
            && self.remote_run().1 / self.item_bytes >= FEWEST_ITEMS_IN_A_RUN
    }

    pub fn bytes(&self) -> usize {
        self.steps.iter().fold(self.item_bytes, |bytes, step| bytes.saturating_mul(step.0))
    }

    /// Whether all the items lie in regions of these sizes.
    pub fn lies_within(&self, sizes: [usize; 2]) -> bool {
        let widen = |side: usize, (low, high): (usize, usize), &(len, strides): &Step| {
            let reach = isize::try_from(len - 1).ok()?.checked_mul(strides[side])?;
            low.checked_add_signed(reach.min(0)).zip(high.checked_add_signed(reach.max(0)))
        };
        [0, 1].into_iter().all(|side| {
            let first = (self.offsets[side], self.offsets[side].saturating_add(self.item_bytes));
            let span = self.steps.iter().try_fold(first, |span, step| widen(side, span, step));
            span.is_some_and(|(_, end)| end <= sizes[side])
        })
    }

    /// How many steps lie outside a contiguous remote run, and the bytes of that run.
    fn remote_run(&self) -> (usize, usize) {
        let (mut outer, mut bytes) = (self.steps.len(), self.item_bytes);
        while outer > 0 && self.steps[outer - 1].1[1] == bytes as isize {
            outer -= 1;
            bytes *= self.steps[outer].0;
        }
        (outer, bytes)
    }

    /// The remote offset and the length of each run, in the order in which the buffer has them.
    pub fn remote_runs(&self) -> impl Iterator<Item = (usize, usize)> {
        let (outer, len) = self.remote_run();
        let steps = self.steps[..outer].iter().map(|&(len, [_, remote])| (len, [remote]));
        walk([self.offsets[1]], steps).into_iter().map(move |[offset]| (offset, len))
    }

    /// The step along which the local items lie closest.
    fn local_innermost(&self) -> Option<usize> {
        (0..self.steps.len()).min_by_key(|&at| self.steps[at].1[0].unsigned_abs().wrapping_sub(1))
    }

    /// Cuts it into parts of at most `limit` bytes, which is at least 512.
    pub fn split(self, limit: usize) -> Vec<Self> {
        let (closest, mut all) = (self.local_innermost(), vec![self.clone()]);
        let mut shape = self;
        for at in 0..shape.steps.len() {
            let (len, strides) = shape.steps[at];
            let unit = if Some(at) == closest { LOCAL_RUN_BYTES / shape.item_bytes } else { 1 };
            shape.steps[at].0 = 1;
            let fitting = limit / shape.bytes();
            let kept = if fitting >= len { len } else { (fitting - fitting % unit).max(unit) };
            shape.steps[at].0 = kept.min(len);
            let cut = |whole: Self| {
                parts(len, kept).map(move |(start, len)| {
                    let (mut part, shift) = (whole.clone(), strides.map(|it| it * start as isize));
                    part.offsets = [0, 1].map(|it| part.offsets[it].wrapping_add_signed(shift[it]));
                    part.steps[at].0 = len;
                    part
                })
            };
            all = all.into_iter().flat_map(cut).collect();
        }
        all.into_iter().map(|it| Self::new(it.offsets, it.item_bytes, &it.steps)).collect()
    }

    /// The copies between a local region at `address` and a buffer that has the items from `offset` on.
    pub fn matrices(&self, address: usize, offset: usize) -> Vec<Matrices> {
        let mut bytes = self.item_bytes;
        let axis = |&(len, [tensor_stride, _]): &Step| {
            let buffer_stride = bytes;
            bytes *= len;
            Axis { len, tensor_stride, buffer_stride }
        };
        let axes = self.steps.iter().rev().map(axis).collect();
        Matrices::of(address + self.offsets[0], offset, self.item_bytes, axes)
    }
}
