//! Our own registered tensors.

use std::fmt;
use std::sync::{Arc, OnceLock, PoisonError, RwLock, RwLockReadGuard};

use super::export::Export;
use super::layout::{Index, Layout, Layouts, TensorInfo};
use super::view::Tensor;
use crate::device::Memory;
use crate::engine::{Engine, Region};
use crate::error::{Error, Result};
use crate::sys::fork;

/// The regions come first, so that they are dropped before their memory.
pub(super) struct Open {
    pub regions: Vec<Region>,
    _owners: Vec<Arc<dyn Memory>>,
}

/// What all the views of one registration share.
pub(super) struct Registration {
    open: RwLock<Option<Open>>,
    engine: Arc<[u8]>,
    /// Each region's metadata, saved by `keep_metadata` for use after the regions close.
    kept_metadata: OnceLock<Vec<Vec<u8>>>,
    fork_generation: u64,
}

impl Registration {
    /// Keeps the regions open. Fails in a forked child, where the lock may be held for good.
    pub fn hold(&self) -> Result<RwLockReadGuard<'_, Option<Open>>> {
        if self.fork_generation != fork::generation() {
            return Err(Error::Closed);
        }
        Ok(self.open.read().unwrap_or_else(PoisonError::into_inner))
    }
}

/// Memory to register.
struct Range {
    start: usize,
    end: usize,
    /// The name of the range's first tensor, for error messages.
    name: Arc<str>,
    is_writable: bool,
}

/// The addresses that a tensor spans.
fn span(Tensor { layout, .. }: &Tensor) -> Result<(usize, usize)> {
    let absurd =
        || Error::InvalidArgument(format!("the strides of {:?} lead outside memory", layout.name));
    if layout.is_empty() { Ok((0, 0)) } else { layout.span().ok_or_else(absurd) }
}

/// Replaces each layout's address by a region and an offset. Overlapping spans share a region.
fn share_regions(layouts: &mut [Layout], spans: Vec<(usize, usize)>) -> Vec<Range> {
    let mut spans: Vec<_> = spans.into_iter().zip(0..).collect();
    spans.sort_unstable();
    let mut regions: Vec<Range> = Vec::new();
    for ((start, end), at) in spans {
        let layout = &mut layouts[at];
        let is_writable = layout.is_writable;
        match regions.last_mut() {
            Some(last) if start < last.end || end == 0 => {
                last.end = end.max(last.end);
                last.is_writable |= is_writable;
            }
            _ => regions.push(Range { start, end, name: layout.name.clone(), is_writable }),
        }
        layout.region = regions.len() - 1;
        layout.offset = if end == 0 { 0 } else { layout.offset - regions[layout.region].start };
    }
    regions
}

/// Named tensors that are registered, or a view of them. Cheap to clone.
///
/// They are deregistered by [`close`](Self::close), or once all the views have been dropped.
#[derive(Clone)]
pub struct Tensors {
    pub(super) registration: Arc<Registration>,
    pub(crate) layouts: Arc<Layouts>,
}

impl Tensors {
    /// Registers tensors, which may be strided, empty or tied to each other. The names must differ.
    pub fn register(
        engine: &Engine,
        tensors: impl IntoIterator<Item = (impl Into<Arc<str>>, Tensor)>,
    ) -> Result<Self> {
        let (mut named, mut names) = (Vec::new(), rustc_hash::FxHashSet::default());
        for (name, mut tensor) in tensors {
            tensor.layout.name = name.into();
            if !names.insert(tensor.layout.name.clone()) {
                return Err(Error::InvalidArgument(format!(
                    "two tensors have the name {:?}; rename one",
                    tensor.layout.name
                )));
            }
            named.push(tensor);
        }
        let spans = named.iter().map(span).collect::<Result<_>>()?;
        Self::register_spans(engine, named, spans)
    }

    /// Registers tensors under the names that they have, which may repeat. With `has_all_memory`,
    /// the whole of each tensor's memory is one region.
    pub(crate) fn register_unchecked(
        engine: &Engine,
        tensors: Vec<Tensor>,
        has_all_memory: bool,
    ) -> Result<Self> {
        let span = |it: &Tensor| match it.owner.as_ref().filter(|_| has_all_memory) {
            Some(memory) => Ok((memory.address(), memory.address() + memory.size())),
            None => span(it),
        };
        let spans = tensors.iter().map(span).collect::<Result<_>>()?;
        Self::register_spans(engine, tensors, spans)
    }

    /// A view of layouts that are parts of these tensors' own.
    pub(crate) fn with_layouts(&self, layouts: Vec<Layout>) -> Self {
        Self { registration: self.registration.clone(), layouts: Layouts::new(layouts) }
    }

    /// Each span holds its tensor, and lies in the memory that the tensor keeps alive.
    fn register_spans(
        engine: &Engine,
        tensors: Vec<Tensor>,
        spans: Vec<(usize, usize)>,
    ) -> Result<Self> {
        engine.check_not_inherited()?;
        let _owners: Vec<_> = tensors.iter().filter_map(|it| it.owner.clone()).collect();
        let mut layouts: Vec<_> = tensors.into_iter().map(|it| it.layout).collect();
        let register = |Range { start, end, name, is_writable }| {
            // SAFETY: the owners outlive the regions, or `Tensor::from_raw` was promised as much.
            let region = unsafe {
                match is_writable {
                    true => engine.register_raw(start, end - start),
                    false => engine.register_raw_read_only(start, end - start),
                }
            };
            region.map_err(|it| Error::Registration { name: name.to_string(), cause: it.into() })
        };
        let ranges = share_regions(&mut layouts, spans);
        let regions = ranges.into_iter().map(register).collect::<Result<_>>()?;
        let registration = Registration {
            open: Some(Open { regions, _owners }).into(),
            engine: engine.metadata().into(),
            kept_metadata: OnceLock::new(),
            fork_generation: fork::generation(),
        };
        Ok(Self { registration: registration.into(), layouts: Layouts::new(layouts) })
    }

    /// What a peer passes to [`RemoteTensors::load`](super::RemoteTensors::load). It has the keys of
    /// only the regions that hold this view, and it is a secret.
    pub fn metadata(&self) -> Result<Vec<u8>> {
        let mut layouts = self.layouts.to_vec();
        let mut used: Vec<_> = layouts.iter().map(|layout| layout.region).collect();
        used.sort_unstable();
        used.dedup();
        for layout in &mut layouts {
            layout.region = used.partition_point(|&other| other < layout.region);
        }
        let regions = match (&*self.registration.hold()?, self.registration.kept_metadata.get()) {
            (Some(open), _) => used.iter().map(|&at| open.regions[at].metadata()).collect(),
            (None, Some(kept)) => used.iter().map(|&at| kept[at].clone()).collect(),
            (None, None) => return Err(Error::TensorsClosed),
        };
        Ok(Export { engine: self.registration.engine.clone(), regions, layouts }.encode())
    }

    /// Lets [`metadata`](Self::metadata) work after `close`. The engine refuses the peers that use it.
    pub fn keep_metadata(&self) {
        if let Ok(Some(open)) = self.registration.hold().as_deref() {
            let metadata = open.regions.iter().map(Region::metadata).collect();
            let _ = self.registration.kept_metadata.set(metadata);
        }
    }

    /// Each tensor's name, shape and type.
    pub fn info(&self) -> Vec<TensorInfo> {
        self.layouts.info()
    }

    /// Only the tensors with these names.
    pub fn select(&self, names: &[impl AsRef<str>]) -> Result<Self> {
        Ok(Self { registration: self.registration.clone(), layouts: self.layouts.select(names)? })
    }

    /// The same part of each tensor.
    pub fn index(&self, index: &[Index]) -> Result<Self> {
        Ok(Self { registration: self.registration.clone(), layouts: self.layouts.index(index)? })
    }

    /// Deregisters all the tensors, of every view. Once this returns, nothing moves in them any more.
    pub fn close(&self) {
        if self.registration.fork_generation == fork::generation() {
            *self.registration.open.write().unwrap_or_else(PoisonError::into_inner) = None;
        }
    }
}

impl fmt::Debug for Tensors {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} registered tensors", self.layouts.len())
    }
}
