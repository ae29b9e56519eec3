//! Where a tensor's elements lie in its region.

use std::sync::Arc;

use pyo3::exceptions::{PyIndexError, PyKeyError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyEllipsis, PySlice};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// A length, and a stride in bytes.
pub type Dimension = (usize, isize);
pub type Dimensions = SmallVec<[Dimension; 5]>;

#[derive(Clone, Serialize, Deserialize)]
pub struct Layout {
    pub name: Arc<str>,
    pub dtype: Arc<str>,
    pub item_bytes: usize,
    pub dimensions: Dimensions,
    /// Python may forbid what the pages allow, as for `bytes`.
    pub is_writable: bool,
    pub region: usize,
    /// Of the first element, which with a negative stride is not the lowest.
    pub offset: usize,
}

impl Layout {
    pub fn shape(&self) -> Vec<usize> {
        self.dimensions.iter().map(|&(len, _)| len).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.item_bytes == 0 || self.dimensions.iter().any(|&(len, _)| len == 0)
    }

    /// The offsets of its lowest byte and past its highest, unless its numbers overflow.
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

    /// As NumPy indexes with integers, slices and an ellipsis.
    pub fn index(&self, index: &[Bound<PyAny>]) -> PyResult<Self> {
        let is_ellipsis = |part: &Bound<PyAny>| part.is_instance_of::<PyEllipsis>();
        let given = index.iter().filter(|part| !is_ellipsis(part)).count();
        let out_of_range = || {
            PyIndexError::new_err(format!(
                "the index does not fit {:?}, of shape {:?}",
                self.name,
                self.shape()
            ))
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
                let slice = slice.indices(len as isize)?;
                let step = if slice.slicelength > 1 { slice.step } else { 1 };
                view.dimensions.push((slice.slicelength, stride.wrapping_mul(step)));
                if slice.slicelength == 0 { 0 } else { slice.start }
            } else {
                let at: isize = part.extract().map_err(|_| {
                    PyTypeError::new_err(
                        "an index is made of integers, slices and `...`; select() takes names",
                    )
                })?;
                let at = if at < 0 { at.wrapping_add(len as isize) } else { at };
                (0..len as isize).contains(&at).then_some(at).ok_or_else(out_of_range)?
            };
            view.offset = view.offset.wrapping_add_signed(first.wrapping_mul(stride));
        }
        view.dimensions.extend(rest);
        Ok(view)
    }
}

pub fn select(all: &[Layout], names: &[String]) -> PyResult<Arc<[Layout]>> {
    let by_name: rustc_hash::FxHashMap<_, _> = all.iter().map(|it| (&*it.name, it)).collect();
    let find = |name: &String| {
        let found = by_name.get(&**name).map(|&it| it.clone());
        found.ok_or_else(|| PyKeyError::new_err(format!("there is no tensor {name:?}")))
    };
    names.iter().map(find).collect()
}

pub fn index(all: &[Layout], index: &[Bound<PyAny>]) -> PyResult<Arc<[Layout]>> {
    all.iter().map(|it| it.index(index)).collect()
}

/// Each one's name, shape and type.
pub type Listing = Vec<(String, Vec<usize>, String)>;

pub fn list(all: &[Layout]) -> Listing {
    all.iter().map(|it| (it.name.to_string(), it.shape(), it.dtype.to_string())).collect()
}
