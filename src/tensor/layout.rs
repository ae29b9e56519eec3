//! Where a tensor's elements lie in its region.

use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::error::{Error, Result};

/// A length, and a stride in bytes.
pub(crate) type Dimension = (usize, isize);
pub(crate) type Dimensions = SmallVec<[Dimension; 5]>;

/// One part of an index, with its meaning in NumPy. A negative position counts from the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Index {
    /// One position, which removes the dimension.
    At(isize),
    /// `start:stop:step`, clipped to the dimension.
    Slice {
        /// The first position, or `None` for the end at which `step` starts.
        start: Option<isize>,
        /// The position at which it ends, or `None` for the other end.
        stop: Option<isize>,
        /// Anything but zero.
        step: isize,
    },
    /// All the dimensions that the other parts leave.
    Ellipsis,
}

impl From<std::ops::Range<isize>> for Index {
    fn from(range: std::ops::Range<isize>) -> Self {
        Self::Slice { start: Some(range.start), stop: Some(range.end), step: 1 }
    }
}

/// A slice's first position and its length, in a dimension of `len`.
fn clip(start: Option<isize>, stop: Option<isize>, step: isize, len: isize) -> (isize, usize) {
    let (low, high) = if step > 0 { (0, len) } else { (-1, len - 1) };
    let place = |at: isize| if at < 0 { at + len } else { at }.clamp(low, high);
    let (from, to) = if step > 0 { (low, high) } else { (high, low) };
    let (first, end) = (start.map_or(from, place), stop.map_or(to, place));
    let reach = ((end - first) * step.signum()).max(0) as usize;
    (first, reach.div_ceil(step.unsigned_abs()))
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Layout {
    pub name: Arc<str>,
    pub dtype: Arc<str>,
    pub item_bytes: usize,
    pub dimensions: Dimensions,
    /// False for a read-only Python object, such as `bytes`, even if its pages are writable.
    pub is_writable: bool,
    pub region: usize,
    /// The first element's offset in the region. With a negative stride, others lie below it.
    pub offset: usize,
}

impl Layout {
    pub fn shape(&self) -> Vec<usize> {
        self.dimensions.iter().map(|&(len, _)| len).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.item_bytes == 0 || self.dimensions.iter().any(|&(len, _)| len == 0)
    }

    /// The start and end offsets of the bytes that the tensor spans, or `None` on overflow.
    pub fn span(&self) -> Option<(usize, usize)> {
        if self.is_empty() {
            return Some((self.offset, self.offset));
        }
        let (mut low, mut high) = (self.offset, self.offset.checked_add(self.item_bytes)?);
        for &(len, stride) in &self.dimensions {
            let reach = isize::try_from(len).ok()?.checked_sub(1)?.checked_mul(stride)?;
            low = low.checked_add_signed(reach.min(0))?;
            high = high.checked_add_signed(reach.max(0))?;
        }
        Some((low, high))
    }

    /// Whether the tensor lies in a region of `size` bytes, so that no offset of it overflows.
    pub fn lies_within(&self, size: usize) -> bool {
        self.dimensions.iter().all(|&(len, _)| isize::try_from(len).is_ok())
            && self.span().is_some_and(|(_, end)| self.is_empty() || end <= size)
    }

    /// Whether the elements lie in row-major order, with no gaps.
    pub fn is_contiguous(&self) -> bool {
        let follow = |bytes: usize, &(len, stride): &Dimension| {
            (len == 1 || stride == bytes as isize).then(|| bytes.saturating_mul(len))
        };
        self.dimensions.iter().rev().try_fold(self.item_bytes, follow).is_some()
    }

    /// The view that an index of integers, slices and an ellipsis selects, as in NumPy.
    pub fn index(&self, index: &[Index]) -> Result<Self> {
        let given = index.iter().filter(|&&part| part != Index::Ellipsis).count();
        let out_of_range =
            || Error::IndexOutOfRange { name: self.name.to_string(), shape: self.shape() };
        let skipped = self.dimensions.len().checked_sub(given).filter(|_| index.len() <= given + 1);
        let (skipped, mut rest) =
            (skipped.ok_or_else(out_of_range)?, self.dimensions.iter().copied());
        let mut view = Self { dimensions: Dimensions::new(), ..self.clone() };
        for &part in index {
            let mut next = || rest.next().ok_or_else(out_of_range);
            let (first, stride) = match part {
                Index::Ellipsis => {
                    view.dimensions.extend(rest.by_ref().take(skipped));
                    continue;
                }
                Index::Slice { step: 0, .. } => {
                    let reason = "a slice cannot be used: its step is zero";
                    return Err(Error::InvalidArgument(reason.into()));
                }
                Index::Slice { start, stop, step } => {
                    let (len, stride) = next()?;
                    let (first, count) = clip(start, stop, step, len as isize);
                    let step = if count > 1 { step } else { 1 };
                    view.dimensions.push((count, stride.wrapping_mul(step)));
                    (if count == 0 { 0 } else { first }, stride)
                }
                Index::At(at) => {
                    let (len, stride) = next()?;
                    let at = if at < 0 { at + len as isize } else { at };
                    let at = (0..len as isize).contains(&at).then_some(at);
                    (at.ok_or_else(out_of_range)?, stride)
                }
            };
            view.offset = view.offset.wrapping_add_signed(first.wrapping_mul(stride));
        }
        view.dimensions.extend(rest);
        Ok(view)
    }
}

/// What a tensor is, wherever it lies.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorInfo {
    /// The name under which it was registered.
    pub name: String,
    /// The length of each dimension.
    pub shape: Vec<usize>,
    /// The type of its elements, such as `bfloat16`.
    pub dtype: String,
}

/// A set of tensors.
pub(crate) struct Layouts {
    all: Vec<Layout>,
    by_name: OnceLock<FxHashMap<Arc<str>, usize>>,
}

impl Deref for Layouts {
    type Target = [Layout];

    fn deref(&self) -> &[Layout] {
        &self.all
    }
}

impl Layouts {
    pub fn new(all: Vec<Layout>) -> Arc<Self> {
        Arc::new(Self { all, by_name: OnceLock::new() })
    }

    pub fn select(&self, names: &[impl AsRef<str>]) -> Result<Arc<Self>> {
        let places = || self.iter().map(|it| it.name.clone()).zip(0..).collect();
        let by_name = self.by_name.get_or_init(places);
        let find = |name: &str| {
            let unknown = || Error::UnknownTensor(name.into());
            by_name.get(name).map(|&at| self[at].clone()).ok_or_else(unknown)
        };
        names.iter().map(|it| find(it.as_ref())).collect::<Result<_>>().map(Self::new)
    }

    pub fn index(&self, index: &[Index]) -> Result<Arc<Self>> {
        self.iter().map(|it| it.index(index)).collect::<Result<_>>().map(Self::new)
    }

    pub fn info(&self) -> Vec<TensorInfo> {
        let info = |it: &Layout| TensorInfo {
            name: it.name.to_string(),
            shape: it.shape(),
            dtype: it.dtype.to_string(),
        };
        self.iter().map(info).collect()
    }
}
