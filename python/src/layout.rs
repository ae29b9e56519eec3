//! Where a tensor's elements lie in its region.

use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use pyo3::prelude::*;
use pyo3::types::{PyEllipsis, PySlice};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::errors::{Failure, Result, invalid};

/// A length, and a stride in bytes.
pub type Dimension = (usize, isize);
pub type Dimensions = SmallVec<[Dimension; 5]>;

#[derive(Clone, Serialize, Deserialize)]
pub struct Layout {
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

    /// The view that an index of integers, slices and an ellipsis selects, as in NumPy.
    fn index(&self, index: &[Bound<PyAny>]) -> Result<Self> {
        let is_ellipsis = |part: &Bound<PyAny>| part.is_instance_of::<PyEllipsis>();
        let given = index.iter().filter(|part| !is_ellipsis(part)).count();
        let out_of_range = || {
            Failure::Ours(
                "OutOfRangeError",
                format!("the index does not fit {:?}, of shape {:?}", self.name, self.shape()),
            )
        };
        let skipped = self.dimensions.len().checked_sub(given).filter(|_| index.len() <= given + 1);
        let (skipped, mut rest) =
            (skipped.ok_or_else(out_of_range)?, self.dimensions.iter().copied());
        let mut view = Self { dimensions: Dimensions::new(), ..self.clone() };
        for part in index {
            if is_ellipsis(part) {
                view.dimensions.extend(rest.by_ref().take(skipped));
                continue;
            }
            let (len, stride) = rest.next().ok_or_else(out_of_range)?;
            let first = if let Ok(slice) = part.cast::<PySlice>() {
                let slice = slice
                    .indices(len as isize)
                    .map_err(|error| invalid(format!("a slice cannot be used: {error}")))?;
                let step = if slice.slicelength > 1 { slice.step } else { 1 };
                view.dimensions.push((slice.slicelength, stride.wrapping_mul(step)));
                if slice.slicelength == 0 { 0 } else { slice.start }
            } else {
                let at: isize = part.extract().map_err(|_| out_of_range())?;
                let at = if at < 0 { at.wrapping_add(len as isize) } else { at };
                (0..len as isize).contains(&at).then_some(at).ok_or_else(out_of_range)?
            };
            view.offset = view.offset.wrapping_add_signed(first.wrapping_mul(stride));
        }
        view.dimensions.extend(rest);
        Ok(view)
    }
}

/// Each tensor's name, shape and type.
pub type Listing = Vec<(String, Vec<usize>, String)>;

/// A set of tensors.
pub struct Layouts {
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

    pub fn select(&self, names: &[String]) -> Result<Arc<Self>> {
        let places = || self.iter().map(|it| it.name.clone()).zip(0..).collect();
        let by_name = self.by_name.get_or_init(places);
        let find = |name: &String| {
            let unknown =
                || Failure::Ours("UnknownNameError", format!("there is no tensor {name:?}"));
            by_name.get(&**name).map(|&at| self[at].clone()).ok_or_else(unknown)
        };
        names.iter().map(find).collect::<Result<_>>().map(Self::new)
    }

    pub fn index(&self, index: &[Bound<PyAny>]) -> Result<Arc<Self>> {
        self.iter().map(|it| it.index(index)).collect::<Result<_>>().map(Self::new)
    }

    pub fn list(&self) -> Listing {
        self.iter().map(|it| (it.name.to_string(), it.shape(), it.dtype.to_string())).collect()
    }

    /// The first few names, for an error message.
    pub fn summary(&self) -> String {
        const SHOWN: usize = 8;
        let names: Vec<_> = self.iter().take(SHOWN).map(|it| format!("{:?}", it.name)).collect();
        match self.len().saturating_sub(SHOWN) {
            0 => names.join(", "),
            more => format!("{} and {more} more", names.join(", ")),
        }
    }
}
