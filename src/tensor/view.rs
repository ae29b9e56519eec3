//! A tensor in this process's memory, before it is registered.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use super::layout::Layout;
use crate::device::Memory;
use crate::error::{Error, Result};

/// The type of a tensor's elements: its name in PyTorch and NumPy, and its size.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DType {
    name: Cow<'static, str>,
    bytes: usize,
}

#[allow(missing_docs)] // The names document the constants.
impl DType {
    pub const UINT8: Self = Self::known("uint8", 1);
    pub const INT32: Self = Self::known("int32", 4);
    pub const INT64: Self = Self::known("int64", 8);
    pub const FLOAT16: Self = Self::known("float16", 2);
    pub const BFLOAT16: Self = Self::known("bfloat16", 2);
    pub const FLOAT32: Self = Self::known("float32", 4);
    pub const FLOAT64: Self = Self::known("float64", 8);

    const fn known(name: &'static str, bytes: usize) -> Self {
        Self { name: Cow::Borrowed(name), bytes }
    }

    /// Any other type, such as `float8_e4m3fn` of one byte.
    pub fn new(name: impl Into<String>, bytes: usize) -> Self {
        Self { name: Cow::Owned(name.into()), bytes }
    }

    /// The type's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The size of one element.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

/// A strided array in host or GPU memory, which it keeps alive. Cheap to clone.
#[derive(Clone)]
pub struct Tensor {
    /// Its `offset` is the first element's address.
    pub(crate) layout: Layout,
    pub(crate) owner: Option<Arc<dyn Memory>>,
}

impl Tensor {
    /// A row-major tensor that starts `offset` bytes into `memory`.
    pub fn new(
        memory: Arc<impl Memory>,
        offset: usize,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Self> {
        Self::within(memory, offset, dtype, shape)
    }

    pub(crate) fn within(
        memory: Arc<dyn Memory>,
        offset: usize,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Self> {
        let strides = row_major(shape, dtype.bytes);
        Self::owning(memory, offset, dtype, shape, &strides)
    }

    /// A tensor whose first element is `offset` bytes into `memory`. The strides are in bytes.
    pub fn strided(
        memory: Arc<impl Memory>,
        offset: usize,
        dtype: DType,
        shape: &[usize],
        strides: &[isize],
    ) -> Result<Self> {
        Self::owning(memory, offset, dtype, shape, strides)
    }

    fn owning(
        memory: Arc<dyn Memory>,
        offset: usize,
        dtype: DType,
        shape: &[usize],
        strides: &[isize],
    ) -> Result<Self> {
        let mut layout = layout(offset, &dtype, shape, strides)?;
        if !layout.lies_within(memory.size()) {
            return Err(Error::InvalidArgument(format!(
                "a tensor of shape {shape:?} at offset {offset} lies outside its memory of {} bytes",
                memory.size()
            )));
        }
        layout.offset = memory.address().wrapping_add(offset);
        Ok(Self { layout, owner: Some(memory) })
    }

    /// A tensor in memory that something else owns. The strides are in bytes.
    ///
    /// # Safety
    ///
    /// The bytes from its lowest element to its highest must be as for
    /// [`Engine::register_raw`](crate::Engine::register_raw), until the tensor and all that it was
    /// given to have been dropped or closed. They need not be writable if it is made
    /// [`read_only`](Self::read_only).
    pub unsafe fn from_raw(
        address: usize,
        dtype: DType,
        shape: &[usize],
        strides: &[isize],
    ) -> Result<Self> {
        Ok(Self { layout: layout(address, &dtype, shape, strides)?, owner: None })
    }

    /// The same tensor, which no transfer may write.
    pub fn read_only(mut self) -> Self {
        self.layout.is_writable = false;
        self
    }

    /// The length of each dimension.
    pub fn shape(&self) -> Vec<usize> {
        self.layout.shape()
    }

    /// The view that `index` selects.
    pub fn index(&self, index: &[super::Index]) -> Result<Self> {
        Ok(Self { layout: self.layout.index(index)?, owner: self.owner.clone() })
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Layout { dtype, offset, .. } = &self.layout;
        write!(formatter, "{:?} of {dtype} at {offset:#x}", self.shape())
    }
}

/// The strides of a row-major tensor. They saturate, so that an absurd shape lies outside memory.
pub(super) fn row_major(shape: &[usize], item_bytes: usize) -> Vec<isize> {
    let (mut strides, mut stride) = (vec![0; shape.len()], item_bytes);
    for (at, &len) in shape.iter().enumerate().rev() {
        strides[at] = isize::try_from(stride).unwrap_or(isize::MAX);
        stride = stride.saturating_mul(len);
    }
    strides
}

fn layout(offset: usize, dtype: &DType, shape: &[usize], strides: &[isize]) -> Result<Layout> {
    if shape.len() != strides.len() || shape.iter().any(|&len| isize::try_from(len).is_err()) {
        return Err(Error::InvalidArgument(format!(
            "the shape {shape:?} and the strides {strides:?} make no tensor; give one stride for each dimension"
        )));
    }
    Ok(Layout {
        name: Arc::default(),
        dtype: dtype.name().into(),
        item_bytes: dtype.bytes,
        dimensions: shape.iter().copied().zip(strides.iter().copied()).collect(),
        is_writable: true,
        region: 0,
        offset,
    })
}
