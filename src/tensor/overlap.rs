//! Finds the transfers whose result would depend on the order of their pieces.

use std::cmp::Reverse;

use smallvec::SmallVec;

use super::layout::Layout;

/// A tensor's bytes, whatever the order of its elements.
#[derive(Clone)]
pub(super) struct Extent {
    /// The tensor's index in the transfer.
    tensor: usize,
    start: usize,
    item_bytes: usize,
    /// Lengths and strides, the widest last.
    steps: SmallVec<[(usize, usize); 4]>,
}

impl Extent {
    /// `base` is the address of the region that holds the tensor.
    pub fn new(tensor: usize, layout: &Layout, base: usize) -> Self {
        let steps = layout.dimensions.iter().filter(|&&(len, _)| len > 1);
        let mut steps: SmallVec<_> = steps.map(|&(len, it)| (len, it.unsigned_abs())).collect();
        steps.sort_unstable_by_key(|&(_, stride): &(usize, usize)| stride);
        let start = base + layout.span().map_or(0, |(low, _)| low);
        Self { tensor, start, item_bytes: layout.item_bytes, steps }
    }

    fn end(&self) -> usize {
        let reach = self.steps.iter().map(|(len, stride)| (len - 1) * stride);
        self.start + self.item_bytes + reach.sum::<usize>()
    }

    fn may_overlap_itself(&self) -> bool {
        let widen = |width, &(len, stride): &(usize, usize)| {
            (stride >= width).then(|| width + (len - 1) * stride)
        };
        self.steps.iter().try_fold(self.item_bytes, widen).is_none()
    }

    /// The extent's bytes within one period of `stride` bytes, with periods counted from `base`.
    /// `None` unless `stride` is the outermost stride and the rest fits in one period.
    fn within_period(&self, base: usize, stride: usize) -> Option<Self> {
        let mut inner = self.clone();
        inner.steps.pop().filter(|&(_, its)| its == stride)?;
        inner.start = (self.start - base).checked_rem(stride)?;
        (inner.end() <= stride).then_some(inner)
    }
}

/// Adds the tensors that may share a byte with themselves or another. The strides alone prove
/// interleaved tensors disjoint, such as a cache's keys and values.
pub(super) fn find_possible_overlaps(extents: &mut [Extent], overlapping: &mut Vec<usize>) {
    extents.sort_unstable_by_key(|it| it.start);
    let mut end = 0;
    let is_joined = |last: &Extent, next: &Extent| {
        end = end.max(last.end());
        next.start < end
    };
    for group in extents.chunk_by(is_joined) {
        if matches!(group, [only] if !only.may_overlap_itself()) {
            continue;
        }
        let stride = group[0].steps.last().map_or(0, |&(_, stride)| stride);
        let inner = group.iter().map(|it| it.within_period(group[0].start, stride));
        match inner.collect::<Option<Vec<_>>>() {
            Some(mut inner) => find_possible_overlaps(&mut inner, overlapping),
            None => overlapping.extend(group.iter().map(|it| it.tensor)),
        }
    }
}

/// The addresses from the extent's first byte to its last.
pub(super) fn span(extent: &Extent) -> Span {
    Span { start: extent.start, end: extent.end(), tensor: extent.tensor, shift: 0 }
}

/// Contiguous bytes of one tensor.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub start: usize,
    pub end: usize,
    pub tensor: usize,
    /// The remote address minus the local one. Overlapping spans with equal shifts copy the same
    /// bytes.
    pub shift: usize,
}

/// Two tensors that get the same byte from different sources.
pub(super) fn find_conflict(destinations: &mut [Span]) -> Option<[usize; 2]> {
    destinations.sort_unstable_by_key(|it| it.start);
    let mut furthest = *destinations.first()?;
    for next in destinations {
        if next.start < furthest.end && next.shift != furthest.shift {
            return Some([furthest.tensor, next.tensor]);
        } else if next.end > furthest.end {
            furthest = *next;
        }
    }
    None
}

/// Two tensors, one from each side, that share a byte.
pub(super) fn find_common(mut sides: [Vec<Span>; 2]) -> Option<[usize; 2]> {
    sides.iter_mut().for_each(|side| side.sort_unstable_by_key(|it| Reverse(it.start)));
    loop {
        let (first, second) = (sides[0].last()?, sides[1].last()?);
        if first.start < second.end && second.start < first.end {
            return Some([first.tensor, second.tensor]);
        }
        sides[usize::from(second.end <= first.start)].pop();
    }
}
