//! Boxes: a range of indexes in each of a tensor's dimensions.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// The first index and the end in each dimension.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Bounds(pub SmallVec<[(usize, usize); 3]>);

impl Bounds {
    pub fn shape(&self) -> Vec<usize> {
        self.0.iter().map(|(start, end)| end - start).collect()
    }

    pub fn elements(&self) -> usize {
        self.0.iter().map(|(start, end)| end - start).product()
    }

    /// Whether `other` is a box with elements, all of them in this one.
    pub fn contains(&self, other: &Self) -> bool {
        let holds = |(ours, theirs): (&(usize, usize), &(usize, usize))| {
            ours.0 <= theirs.0 && theirs.0 < theirs.1 && theirs.1 <= ours.1
        };
        self.0.len() == other.0.len() && self.0.iter().zip(&other.0).all(holds)
    }

    pub fn intersection(&self, other: &Self) -> Option<Self> {
        let common = self.0.iter().zip(&other.0).map(|(a, b)| (a.0.max(b.0), a.1.min(b.1)));
        common.clone().all(|(start, end)| start < end).then(|| Self(common.collect()))
    }

    /// Adds to `rest` the boxes that remain without `inner`, which lies in this one.
    pub fn subtract(mut self, inner: &Self, rest: &mut Vec<Self>) {
        for (axis, &(first, last)) in inner.0.iter().enumerate() {
            let (start, end) = self.0[axis];
            for side in [(start, first), (last, end)].into_iter().filter(|it| it.0 < it.1) {
                self.0[axis] = side;
                rest.push(self.clone());
            }
            self.0[axis] = (first, last);
        }
    }

    /// Cuts it into nearly equal boxes of at most `limit` elements, in row-major order.
    pub fn split(&self, limit: usize) -> Vec<Self> {
        let (elements, limit) = (self.elements(), limit.max(1));
        let axis = self.0.iter().position(|(start, end)| end - start > 1);
        let Some(axis) = axis.filter(|_| elements > limit) else { return vec![self.clone()] };
        let (start, len) = (self.0[axis].0, self.0[axis].1 - self.0[axis].0);
        let count = len.div_ceil((limit / (elements / len)).max(1));
        let edge = |at: usize| start + at * (len / count) + at.min(len % count);
        let slab = |at| {
            let mut slab = self.clone();
            slab.0[axis] = (edge(at), edge(at + 1));
            slab.split(limit)
        };
        (0..count).flat_map(slab).collect()
    }
}

/// As a NumPy index.
impl std::fmt::Display for Bounds {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let ranges: Vec<_> = self.0.iter().map(|(start, end)| format!("{start}:{end}")).collect();
        write!(formatter, "[{}]", ranges.join(", "))
    }
}
