//! A publisher's copy of its shards, which subscribers read while the trainer goes on.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::manifest;
use super::protocol::{Manifest, SumRequest};
use crate::device::{Device, DeviceBuffer, Memory};
use crate::engine::{Engine, HostBuffer};
use crate::error::{Error, Result};
use crate::tensor::{Access, Cast, DType, Place, Scratch, Shard, Tensor, Tensors};

const ALIGNMENT: usize = 256;
/// One announcement covers chunks with about this many of our bytes, or one chunk.
const BYTES_PER_ANNOUNCEMENT: usize = 1 << 20;

/// How one shard lies in a snapshot.
#[derive(PartialEq)]
struct Entry {
    place: Place,
    device: Option<Device>,
    offset: usize,
    /// An earlier shard has the same elements, and their copy.
    is_tied: bool,
}

/// The shards of one version, and what a snapshot of them needs.
pub(super) struct Sources {
    shards: Vec<(Access, Option<Cast>)>,
    entries: Vec<Entry>,
    sizes: FxHashMap<Option<Device>, usize>,
}

impl Sources {
    pub fn new(shards: &[Shard], dtype: Option<&DType>) -> Result<Self> {
        let (mut sources, mut offsets) = (Self::empty(), FxHashMap::default());
        for shard in shards.iter().filter(|it| it.place.bytes() > 0) {
            let (access, mut place) = (Access::new(shard.clone())?, shard.place.clone());
            let cast = dtype.and_then(|to| Cast::between(&place.dtype, place.item_bytes, to));
            if let Some(to) = dtype.filter(|_| cast.is_some()) {
                (place.dtype, place.item_bytes) = (to.name().into(), to.bytes());
            }
            let (device, mut is_tied) = (access.device().cloned(), true);
            let offset = *offsets.entry(shard.identity()).or_insert_with(|| {
                let (size, bytes) =
                    (sources.sizes.entry(device.clone()).or_default(), place.bytes());
                is_tied = false;
                std::mem::replace(size, size.saturating_add(bytes.next_multiple_of(ALIGNMENT)))
            });
            sources.shards.push((access, cast));
            sources.entries.push(Entry { place, device, offset, is_tied });
        }
        Ok(sources)
    }

    fn empty() -> Self {
        Self { shards: Vec::new(), entries: Vec::new(), sizes: FxHashMap::default() }
    }
}

/// One buffer on each device that the shards are on.
pub(super) struct Snapshot {
    pub manifest: Manifest,
    entries: Vec<Entry>,
    copies: Vec<Access>,
    _registered: Tensors,
}

impl Snapshot {
    /// Allocates and registers room for the sources, and takes their entries.
    pub fn new(engine: &Engine, sources: &mut Sources) -> Result<Self> {
        let mut buffers = FxHashMap::<_, Arc<dyn Memory>>::default();
        for (device, &size) in &sources.sizes {
            match device {
                Some(gpu) => buffers.insert(device, Arc::new(DeviceBuffer::new(gpu, size)?)),
                None => buffers.insert(device, Arc::new(HostBuffer::new(size)?)),
            };
        }
        let copy = |Entry { place, device, offset, .. }: &Entry| {
            let dtype = DType::new(&*place.dtype, place.item_bytes);
            let tensor =
                Tensor::within(buffers[device].clone(), *offset, dtype, &place.bounds.shape())?;
            Access::new(Shard::new(&place.name, tensor.read_only(), &place.offset(), &place.whole)?)
        };
        let copies = sources.entries.iter().map(copy).collect::<Result<Vec<_>>>()?;
        let (places, tensors): (Vec<_>, _) =
            copies.iter().map(|it| (it.shard.place.clone(), it.shard.tensor.clone())).unzip();
        let _registered = Tensors::register_unchecked(engine, tensors, true)?;
        let manifest = manifest::describe(&places, &_registered)?;
        Ok(Self { manifest, entries: std::mem::take(&mut sources.entries), copies, _registered })
    }

    pub fn fits(&self, sources: &Sources) -> bool {
        self.entries == sources.entries
    }

    /// The sources are ones that it fits, or was made for.
    pub fn fill(&self, sources: &Sources, scratch: &mut Scratch) -> Result<()> {
        let all = sources.shards.iter().zip(&self.copies).zip(&self.entries);
        let untied = all.filter(|(_, entry)| !entry.is_tied);
        scratch.copy(untied.map(|(((source, cast), copy), _)| (source, copy, *cast)))
    }

    /// Our share in the checksums of the first few chunks that are asked for.
    pub fn sums(&self, request: &SumRequest, scratch: &mut Scratch) -> Result<Vec<u64>> {
        let (first, mut bytes, mut sums) = (request.positions.start, 0, Vec::new());
        let mut parts = &request.parts[request.parts.partition_point(|it| it.position < first)..];
        // The bound is for a request whose end is absurd.
        for position in request.positions.clone().take(1 << 16) {
            let count = parts.iter().take_while(|it| it.position == position).count();
            if count > 0 && bytes >= BYTES_PER_ANNOUNCEMENT {
                break;
            }
            let mut boxes = Vec::new();
            for part in parts.split_off(..count).unwrap_or_default() {
                let copy = self.copies.get(part.shard);
                let copy = copy.filter(|it| it.shard.place.bounds.contains(&part.bounds));
                let copy =
                    copy.ok_or_else(|| Error::Metadata("it names a box that we lack".into()))?;
                boxes.push((copy, &part.bounds));
                bytes += part.bounds.elements() * copy.shard.place.item_bytes;
            }
            sums.push(scratch.checksum(boxes)?);
        }
        Ok(sums)
    }
}
