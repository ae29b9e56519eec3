//! A peer's registered tensors.

use std::fmt;
use std::sync::Arc;

use super::export::{Export, damaged};
use super::layout::{Index, Layout, Layouts, TensorInfo};
use crate::engine::{Peer, RemoteRegion};
use crate::error::Result;

/// A peer's tensors, or a view of them. Cheap to clone.
#[derive(Clone)]
pub struct RemoteTensors {
    pub(crate) regions: Arc<[RemoteRegion]>,
    pub(crate) layouts: Arc<Layouts>,
    pub(super) is_in_this_process: bool,
}

impl RemoteTensors {
    /// Loads what [`Tensors::metadata`](super::Tensors::metadata) gave the peer.
    pub fn load(peer: &Peer, metadata: &[u8]) -> Result<Self> {
        let export = Export::decode(metadata)?;
        let regions = export.regions.iter().map(|it| peer.load_region(it));
        let regions = regions.collect::<Result<Arc<[_]>>>()?;
        let is_inside =
            |it: &Layout| regions.get(it.region).is_some_and(|its| it.lies_within(its.size()));
        export.layouts.iter().all(is_inside).then_some(()).ok_or_else(damaged)?;
        let is_in_this_process = export.is_of_this_process();
        Ok(Self { regions, layouts: Layouts::new(export.layouts), is_in_this_process })
    }

    /// A view of layouts that are parts of these tensors' own.
    pub(crate) fn with_layouts(&self, layouts: Vec<Layout>) -> Self {
        Self { regions: self.regions.clone(), layouts: Layouts::new(layouts), ..*self }
    }

    /// Each tensor's name, shape and type.
    pub fn info(&self) -> Vec<TensorInfo> {
        self.layouts.info()
    }

    /// The tensors' names.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.layouts.iter().map(|it| &*it.name)
    }

    /// Only the tensors with these names.
    pub fn select(&self, names: &[impl AsRef<str>]) -> Result<Self> {
        Ok(Self { regions: self.regions.clone(), layouts: self.layouts.select(names)?, ..*self })
    }

    /// The same part of each tensor.
    pub fn index(&self, index: &[Index]) -> Result<Self> {
        Ok(Self { regions: self.regions.clone(), layouts: self.layouts.index(index)?, ..*self })
    }
}

impl fmt::Debug for RemoteTensors {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} tensors of a peer", self.layouts.len())
    }
}
