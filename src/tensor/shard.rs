//! A tensor that is one box of a larger one.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::bounds::Bounds;
use super::layout::Layout;
use super::overlap::{self, Extent};
use super::view::Tensor;
use crate::error::{Error, Result};

/// No tensor has more bytes, so sums and products of its sizes cannot overflow.
const MOST_BYTES: usize = 1 << 56;

/// A box of a whole tensor, wherever its elements lie.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Place {
    pub name: Arc<str>,
    pub dtype: Arc<str>,
    pub item_bytes: usize,
    /// The whole tensor's shape.
    pub whole: Vec<usize>,
    pub bounds: Bounds,
}

impl Place {
    pub fn new(layout: &Layout, offset: &[usize], whole: Vec<usize>) -> Result<Self> {
        let (name, shape, item_bytes) = (layout.name.clone(), layout.shape(), layout.item_bytes);
        let ends =
            offset.iter().zip(&shape).map(|(&start, &len)| (start, start.saturating_add(len)));
        let bounds = Bounds(ends.collect());
        let bytes =
            whole.iter().fold(item_bytes.max(1), |bytes, &len| bytes.saturating_mul(len.max(1)));
        let fits = [offset.len(), whole.len()] == [shape.len(); 2]
            && bounds.0.iter().zip(&whole).all(|(&(_, end), &len)| end <= len);
        if !fits || bytes > MOST_BYTES {
            return Err(Error::InvalidArgument(format!(
                "a shard of {name:?} with the shape {shape:?} at the offset {offset:?} is no box of a tensor of shape {whole:?}"
            )));
        }
        Ok(Self { name, dtype: layout.dtype.clone(), item_bytes, whole, bounds })
    }

    pub fn offset(&self) -> Vec<usize> {
        self.bounds.0.iter().map(|&(start, _)| start).collect()
    }

    pub fn bytes(&self) -> usize {
        self.bounds.elements() * self.item_bytes
    }

    /// The part of `layout`, which holds this box, that holds `inner`, which lies in this box.
    pub fn view(&self, layout: &Layout, inner: &Bounds) -> Layout {
        let mut view = layout.clone();
        for ((len, stride), (ours, its)) in
            view.dimensions.iter_mut().zip(self.bounds.0.iter().zip(&inner.0))
        {
            *len = its.1 - its.0;
            view.offset = view.offset.wrapping_add_signed((its.0 - ours.0) as isize * *stride);
        }
        view
    }
}

/// A tensor of ours, and the box that it is of a whole tensor which may exist nowhere.
#[derive(Clone, Debug)]
pub struct Shard {
    pub(crate) place: Place,
    pub(crate) tensor: Tensor,
}

impl Shard {
    /// `tensor` is the box at `offset` of the whole tensor `name`, whose shape is `shape`.
    pub fn new(name: &str, mut tensor: Tensor, offset: &[usize], shape: &[usize]) -> Result<Self> {
        tensor.layout.name = name.into();
        if tensor.layout.span().is_none() {
            return Err(Error::InvalidArgument(format!(
                "the strides of {name:?} lead outside memory"
            )));
        }
        Ok(Self { place: Place::new(&tensor.layout, offset, shape.into())?, tensor })
    }

    /// `tensor` is all of the tensor `name`.
    pub fn whole(name: &str, tensor: Tensor) -> Result<Self> {
        let shape = tensor.shape();
        Self::new(name, tensor, &vec![0; shape.len()], &shape)
    }

    /// Equal for tied tensors, which are the same elements under two names.
    pub(crate) fn identity(&self) -> impl std::hash::Hash + Eq + use<> {
        let Layout { offset, dimensions, dtype, .. } = &self.tensor.layout;
        (*offset, dimensions.clone(), dtype.clone())
    }

    /// Refuses shards that cannot each be given values of their own.
    pub(crate) fn check_destinations(shards: &[Self]) -> Result<()> {
        let layouts = || shards.iter().map(|it| &it.tensor.layout);
        if let Some(Layout { name, .. }) = layouts().find(|it| !it.is_writable) {
            return Err(Error::Mismatch(format!(
                "{name:?} is read-only here, as a JAX array always is; pull into a tensor that can be written"
            )));
        }
        let extents = layouts().enumerate().map(|(at, it)| Extent::new(at, it, 0));
        let (mut extents, mut suspects) = (Vec::from_iter(extents), Vec::new());
        overlap::find_possible_overlaps(&mut extents, &mut suspects);
        let mut runs = Vec::new();
        for tensor in suspects {
            let layout = &shards[tensor].tensor.layout;
            super::plan::add_runs(layout, tensor, &mut runs)?;
        }
        match overlap::find_conflict(&mut runs).map(|it| it.map(|at| &shards[at].place.name)) {
            Some([first, second]) => Err(Error::InvalidArgument(format!(
                "elements of {first:?} and {second:?} share memory here, and would get different values; give each shard memory of its own"
            ))),
            None => Ok(()),
        }
    }
}
