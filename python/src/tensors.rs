//! Named tensors in registered memory, ours and a peer's.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use serde::{Deserialize, Serialize};
use slingrail::{Error, Operation, Region, RemoteRegion, Repeat};

use crate::engine::{Closable, Engine, Peer};
use crate::errors::{Failure, Result};
use crate::layout::{self, Layout, Listing};
use crate::plan::{Pages, Placement, Plan};
use crate::transfer::Transfer;

const MAGIC: &[u8] = b"SLRt";
const VERSION: u8 = 1;

/// It follows the magic and the version, and a CRC-32 of all that follows it.
#[derive(Serialize, Deserialize)]
struct Export {
    engine: Vec<u8>,
    regions: Vec<Vec<u8>>,
    layouts: Vec<Layout>,
}

fn damaged() -> Error {
    Error::Metadata("it is truncated or was altered on the way; export it again".into())
}

/// The record, once its frame has been checked.
fn unwrap(blob: &[u8]) -> Result<&[u8]> {
    let refuse = |reason: String| Err(Error::Metadata(reason).into());
    match (blob.strip_prefix(MAGIC), blob.split_last_chunk()) {
        (None, _) => {
            refuse("it is not the `metadata` of tensors; pass on those bytes, whole".into())
        }
        (Some([VERSION, record @ .., _, _, _, _]), Some((all, crc)))
            if crc32fast::hash(all).to_le_bytes() == *crc =>
        {
            Ok(record)
        }
        (Some([VERSION, ..] | []), _) => Err(damaged().into()),
        (Some([version, ..]), _) => refuse(format!(
            "it has version {version}, and this release reads {VERSION}; use the same slingrail release on both sides"
        )),
    }
}

/// The metadata of the engine that exported these tensors.
#[pyfunction]
pub fn engine_of(blob: &[u8]) -> Result<Vec<u8>> {
    Ok(postcard::take_from_bytes(unwrap(blob)?).map_err(|_| damaged())?.0)
}

/// A name, an address, a type, an element's size, a shape, strides in bytes, and whether it is writable.
type Description = (String, usize, String, usize, Vec<usize>, Vec<isize>, bool);

#[pyclass(frozen)]
pub struct Tensors {
    regions: Arc<Closable<Vec<Region>>>,
    layouts: Arc<[Layout]>,
}

/// Gives each its region and its offset there, in place of its address. Overlapping ones share a region.
fn share_regions(layouts: &mut [Layout]) -> Result<Vec<(usize, usize, Arc<str>)>> {
    let mut spans = Vec::new();
    for (at, layout) in layouts.iter().enumerate() {
        let absurd = || {
            Error::InvalidArgument(format!("the strides of {:?} lead outside memory", layout.name))
        };
        spans
            .push((if layout.is_empty() { (0, 0) } else { layout.span().ok_or_else(absurd)? }, at));
    }
    spans.sort_unstable();
    let mut regions: Vec<(usize, usize, Arc<str>)> = Vec::new();
    for ((start, end), at) in spans {
        let layout = &mut layouts[at];
        match regions.last_mut() {
            Some((_, last, _)) if start < *last || end == 0 => *last = end.max(*last),
            _ => regions.push((start, end, layout.name.clone())),
        }
        layout.region = regions.len() - 1;
        layout.offset = if end == 0 { 0 } else { layout.offset - regions[layout.region].0 };
    }
    Ok(regions)
}

#[pymethods]
impl Tensors {
    /// The caller keeps the memory until `close` has returned.
    #[new]
    fn new(py: Python, engine: &Engine, described: Vec<Description>) -> Result<Self> {
        let layout =
            |(name, offset, dtype, item_bytes, shape, strides, is_writable): Description| Layout {
                name: name.into(),
                dtype: dtype.into(),
                item_bytes,
                dimensions: shape.into_iter().zip(strides).collect(),
                is_writable,
                region: 0,
                offset,
            };
        let mut layouts: Vec<_> = described.into_iter().map(layout).collect();
        let spans = share_regions(&mut layouts)?;
        let regions = py.detach(|| {
            let engine = engine.0.get()?;
            let register = |(start, end, name): (usize, usize, Arc<str>)| {
                // SAFETY: the caller's promise.
                let region = unsafe { engine.register_raw(start, end - start) };
                region.map_err(|error| Failure::from(error).about(&name))
            };
            spans.into_iter().map(register).collect::<Result<Vec<_>>>()
        })?;
        Ok(Self {
            regions: Arc::new(Closable::new(regions, "the tensors have")),
            layouts: layouts.into(),
        })
    }

    /// It has the keys of only those regions in which its tensors lie.
    fn metadata(&self, engine: &Engine) -> Result<Vec<u8>> {
        let (all, mut layouts) = (self.regions.get()?, self.layouts.to_vec());
        let mut used: Vec<_> = layouts.iter().map(|layout| layout.region).collect();
        used.sort_unstable();
        used.dedup();
        layouts
            .iter_mut()
            .for_each(|it| it.region = used.partition_point(|&other| other < it.region));
        let regions = used.iter().map(|&region| all[region].metadata()).collect();
        let export = Export { engine: engine.0.get()?.metadata(), regions, layouts };
        // Writing plain records to a vector cannot fail.
        let mut blob =
            postcard::to_extend(&export, [MAGIC, &[VERSION]].concat()).unwrap_or_default();
        blob.extend(crc32fast::hash(&blob).to_le_bytes());
        Ok(blob)
    }

    fn list(&self) -> Listing {
        layout::list(&self.layouts)
    }

    fn select(&self, names: Vec<String>) -> PyResult<Self> {
        Ok(Self { regions: self.regions.clone(), layouts: layout::select(&self.layouts, &names)? })
    }

    fn index(&self, index: Vec<Bound<PyAny>>) -> PyResult<Self> {
        Ok(Self { regions: self.regions.clone(), layouts: layout::index(&self.layouts, &index)? })
    }

    /// `pages` is an axis, and the page numbers of each side as 64-bit integers.
    fn prepare(
        &self,
        py: Python,
        writes: bool,
        peer: &Peer,
        remote: &Remote,
        pages: Option<(usize, Bound<PyBytes>, Bound<PyBytes>)>,
    ) -> Result<Transfer> {
        let numbers = |bytes: Bound<PyBytes>| {
            bytes
                .as_bytes()
                .as_chunks()
                .0
                .iter()
                .map(|&number| i64::from_ne_bytes(number))
                .collect()
        };
        let pages =
            pages.map(|(axis, ours, theirs)| Pages { axis, numbers: [ours, theirs].map(numbers) });
        let operation = if writes { Operation::Write } else { Operation::Read };
        py.detach(|| {
            let plan = Plan::new(operation, &self.layouts, &remote.layouts, pages.as_ref())?;
            let regions = self.regions.get()?;
            let repeats =
                plan.placements.iter().map(|&Placement { pattern, regions: places, offsets }| {
                    Repeat {
                        local: &regions[places[0]],
                        local_offset: offsets[0],
                        remote: &remote.regions[places[1]],
                        remote_offset: offsets[1],
                        pattern: &plan.patterns[pattern],
                    }
                });
            Ok(Transfer(peer.0.get()?.prepare_repeated(operation, repeats)?))
        })
    }

    fn close(&self, py: Python) {
        self.regions.close(py);
    }
}

#[pyclass(frozen)]
pub struct Remote {
    regions: Arc<[RemoteRegion]>,
    layouts: Arc<[Layout]>,
}

#[pymethods]
impl Remote {
    #[new]
    fn new(peer: &Peer, blob: &[u8]) -> Result<Self> {
        let Export { regions, layouts, .. } =
            postcard::from_bytes(unwrap(blob)?).map_err(|_| damaged())?;
        let peer = peer.0.get()?;
        let regions = regions
            .iter()
            .map(|it| peer.load_region(it))
            .collect::<slingrail::Result<Arc<[_]>>>()?;
        let is_inside = |it: &Layout| {
            it.dimensions.iter().all(|&(len, _)| isize::try_from(len).is_ok())
                && regions
                    .get(it.region)
                    .zip(it.span())
                    .is_some_and(|(region, (_, end))| it.is_empty() || end <= region.size())
        };
        layouts.iter().all(is_inside).then_some(()).ok_or_else(damaged)?;
        Ok(Self { regions, layouts: layouts.into() })
    }

    fn list(&self) -> Listing {
        layout::list(&self.layouts)
    }

    fn select(&self, names: Vec<String>) -> PyResult<Self> {
        Ok(Self { regions: self.regions.clone(), layouts: layout::select(&self.layouts, &names)? })
    }

    fn index(&self, index: Vec<Bound<PyAny>>) -> PyResult<Self> {
        Ok(Self { regions: self.regions.clone(), layouts: layout::index(&self.layouts, &index)? })
    }
}
