//! Named tensors in registered memory, ours and a peer's.

use std::sync::{Arc, OnceLock};

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use serde::{Deserialize, Serialize};
use slingrail::{Error, Operation, Region, RemoteRegion, Repeat};

use crate::closable::Closable;
use crate::engine::{Engine, Peer};
use crate::errors::{Failure, Result};
use crate::layout::{Layout, Layouts, Listing};
use crate::pages::Pages;
use crate::plan::{Addresses, Placement, Plan};
use crate::transfer::Transfer;

const MAGIC: &[u8] = b"SLRt";
const VERSION: u8 = 1;

/// The body of tensor metadata. The blob is the magic, the version, this record, and a CRC-32 of
/// all three.
#[derive(Serialize, Deserialize)]
struct Export {
    engine: Vec<u8>,
    regions: Vec<Vec<u8>>,
    layouts: Vec<Layout>,
}

fn damaged() -> Error {
    Error::Metadata("it is truncated or was altered on the way; export it again".into())
}

/// Checks the blob's magic, version and CRC, and returns the serialized `Export`.
fn checked_body(blob: &[u8]) -> Result<&[u8]> {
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
    Ok(postcard::take_from_bytes(checked_body(blob)?).map_err(|_| damaged())?.0)
}

/// A name, an address, a type, an element's size, a shape, strides in bytes, and whether it is writable.
type Description = (String, usize, String, usize, Vec<usize>, Vec<isize>, bool);

struct Regions {
    open: Closable<Vec<Region>>,
    /// Each region's metadata, saved by `keep_metadata` for use after the regions close.
    kept_metadata: OnceLock<Vec<Vec<u8>>>,
}

impl Regions {
    fn metadata(&self, places: &[usize]) -> Result<Vec<Vec<u8>>> {
        match (self.open.get(), self.kept_metadata.get()) {
            (Ok(open), _) => Ok(places.iter().map(|&at| open[at].metadata()).collect()),
            (Err(_), Some(kept)) => Ok(places.iter().map(|&at| kept[at].clone()).collect()),
            (Err(closed), None) => Err(closed),
        }
    }
}

#[pyclass(frozen)]
pub struct Tensors {
    regions: Arc<Regions>,
    layouts: Arc<Layouts>,
}

/// The page numbers of one side as 64-bit integers, and the length of the mask that gave them.
type Numbers<'py> = (Bound<'py, PyBytes>, Option<usize>);

/// Memory to register.
struct Range {
    start: usize,
    end: usize,
    /// The name of the range's first tensor, for error messages.
    name: Arc<str>,
    is_writable: bool,
}

/// Replaces each layout's address by a region and an offset. Overlapping tensors share a region.
fn share_regions(layouts: &mut [Layout]) -> Result<Vec<Range>> {
    let mut spans = Vec::new();
    for (at, layout) in layouts.iter().enumerate() {
        let absurd = || {
            Error::InvalidArgument(format!("the strides of {:?} lead outside memory", layout.name))
        };
        spans
            .push((if layout.is_empty() { (0, 0) } else { layout.span().ok_or_else(absurd)? }, at));
    }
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
            let register = |Range { start, end, name, is_writable }| {
                // SAFETY: the caller keeps the memory until `close` has returned.
                let region = unsafe {
                    match is_writable {
                        true => engine.register_raw(start, end - start),
                        false => engine.register_raw_read_only(start, end - start),
                    }
                };
                region.map_err(|error| Failure::from(error).about(&name))
            };
            spans.into_iter().map(register).collect::<Result<Vec<_>>>()
        })?;
        let open = Closable::new(regions, "the tensors have");
        let regions = Arc::new(Regions { open, kept_metadata: OnceLock::new() });
        Ok(Self { regions, layouts: Layouts::new(layouts) })
    }

    /// Lets `metadata` work after `close`. The engine refuses the peers that use it.
    fn keep_metadata(&self) {
        if let Ok(open) = self.regions.open.get() {
            let _ = self.regions.kept_metadata.set(open.iter().map(Region::metadata).collect());
        }
    }

    /// Exports the selected tensors, with the rkeys of only the regions that hold them.
    fn metadata(&self, engine: &Engine) -> Result<Vec<u8>> {
        let mut layouts = self.layouts.to_vec();
        let mut used: Vec<_> = layouts.iter().map(|layout| layout.region).collect();
        used.sort_unstable();
        used.dedup();
        layouts
            .iter_mut()
            .for_each(|it| it.region = used.partition_point(|&other| other < it.region));
        let regions = self.regions.metadata(&used)?;
        let export = Export { engine: engine.0.get()?.metadata(), regions, layouts };
        // Writing plain records to a vector cannot fail.
        let mut blob =
            postcard::to_extend(&export, [MAGIC, &[VERSION]].concat()).unwrap_or_default();
        blob.extend(crc32fast::hash(&blob).to_le_bytes());
        Ok(blob)
    }

    fn list(&self) -> Listing {
        self.layouts.list()
    }

    fn select(&self, names: Vec<String>) -> Result<Self> {
        Ok(Self { regions: self.regions.clone(), layouts: self.layouts.select(&names)? })
    }

    fn index(&self, index: Vec<Bound<PyAny>>) -> Result<Self> {
        Ok(Self { regions: self.regions.clone(), layouts: self.layouts.index(&index)? })
    }

    /// `pages` is the axis, the local page numbers and the remote ones.
    fn prepare(
        &self,
        py: Python,
        writes: bool,
        peer: &Peer,
        remote: &Remote,
        pages: Option<(isize, Numbers, Numbers)>,
    ) -> Result<Transfer> {
        let numbers = |bytes: Bound<PyBytes>| {
            bytes.as_bytes().as_chunks().0.iter().map(|&it| i64::from_ne_bytes(it)).collect()
        };
        let pages = pages.map(|(axis, (ours, our_mask), (theirs, their_mask))| Pages {
            axis,
            numbers: [ours, theirs].map(numbers),
            masks: [our_mask, their_mask],
        });
        let operation = if writes { Operation::Write } else { Operation::Read };
        py.detach(|| {
            let regions = self.regions.open.get()?;
            let of = &|side, region: usize| match side {
                0 => regions[region].address(),
                _ => remote.regions[region].address(),
            };
            let addresses = Addresses { of, are_in_one_process: remote.is_in_this_process };
            let plan = Plan::new(operation, &self.layouts, &remote.layouts, pages, &addresses)?;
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
            let transfer = peer.0.get()?.prepare_repeated(operation, repeats)?;
            Ok(Transfer::new(transfer, remote.layouts.clone()))
        })
    }

    fn close(&self, py: Python) {
        self.regions.open.close(py);
    }
}

#[pyclass(frozen)]
pub struct Remote {
    regions: Arc<[RemoteRegion]>,
    layouts: Arc<Layouts>,
    is_in_this_process: bool,
}

#[pymethods]
impl Remote {
    #[new]
    fn new(peer: &Peer, blob: &[u8], is_in_this_process: bool) -> Result<Self> {
        let Export { regions, layouts, .. } =
            postcard::from_bytes(checked_body(blob)?).map_err(|_| damaged())?;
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
        Ok(Self { regions, layouts: Layouts::new(layouts), is_in_this_process })
    }

    fn list(&self) -> Listing {
        self.layouts.list()
    }

    fn select(&self, names: Vec<String>) -> Result<Self> {
        Ok(Self { regions: self.regions.clone(), layouts: self.layouts.select(&names)?, ..*self })
    }

    fn index(&self, index: Vec<Bound<PyAny>>) -> Result<Self> {
        Ok(Self { regions: self.regions.clone(), layouts: self.layouts.index(&index)?, ..*self })
    }
}
