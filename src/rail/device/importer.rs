//! The initiator's side: its streams, and its links to the peers whose memory it maps.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use super::SOCKET;
use super::link::{Link, MapError};
use super::pages::{FencePage, MAX_STREAMS};
use crate::device::{Device, Mover, Stream, Timeline};
use crate::error::{Error, Result};
use crate::rail::host;
use crate::sys::blocking::BlockingPool;
use crate::sys::sync::lock;
use crate::wire::EngineMetadata;

pub(crate) struct Importer {
    /// Made for the first stream.
    fence_page: Mutex<Option<Arc<FencePage>>>,
    streams: AtomicUsize,
    /// By the peer's instance.
    links: Mutex<FxHashMap<u64, Arc<Link>>>,
    blocking_pool: BlockingPool,
}

impl Importer {
    pub fn new(blocking_pool: &BlockingPool) -> Arc<Self> {
        let (fence_page, streams, links) = Default::default();
        Arc::new(Self { fence_page, streams, links, blocking_pool: blocking_pool.clone() })
    }

    fn fence_page(&self) -> std::io::Result<Arc<FencePage>> {
        let mut fence_page = lock(&self.fence_page);
        match &*fence_page {
            Some(fence_page) => Ok(fence_page.clone()),
            None => Ok(fence_page.insert(Arc::new(FencePage::create()?)).clone()),
        }
    }

    /// Creates a mover that reports to the fence page, and gives its index there. Can block on the GPU.
    pub(super) fn mover(&self, device: &Device) -> Result<(Mover, usize)> {
        let number = self.streams.fetch_add(1, Relaxed);
        Error::check_limit("the number of an engine's GPU streams", MAX_STREAMS, number + 1)?;
        let fence_page = self.fence_page().map_err(Error::system("make a shared page"))?;
        let (stream, counter) = (Stream::urgent(device)?, fence_page.counter(number, device)?);
        // SAFETY: the word is this stream's alone, and the fence page keeps it pinned.
        let timeline = unsafe { Timeline::counting_at(stream, counter, fence_page) }?;
        Ok((Mover::new(timeline)?, number))
    }

    /// The link to `peer`, started if necessary. Never blocks.
    pub(super) fn link_to(&self, peer: &EngineMetadata) -> Result<Arc<Link>, MapError> {
        let mut links = lock(&self.links);
        if let Some(link) = links.get(&peer.instance).filter(|link| !link.has_ended()) {
            return Ok(link.clone());
        }
        if let Some(error) = links.remove(&peer.instance).and_then(|link| link.failure()) {
            return Err(error);
        }
        let path = host::file_beside(peer.rails.iter(), SOCKET).unwrap_or_default();
        let link = Link::start(path, peer.secret, self.fence_page()?, &self.blocking_pool)?;
        links.insert(peer.instance, link.clone());
        Ok(link)
    }

    /// Starts to unmap the peer's memory.
    pub fn forget(&self, peer: u64) {
        let link = lock(&self.links).remove(&peer);
        link.inspect(|link| link.end(None));
    }

    pub fn close(&self) {
        let links = std::mem::take(&mut *lock(&self.links));
        links.values().for_each(|link| link.end(None));
        let fence_page = lock(&self.fence_page).take();
        if fence_page.is_some() {
            // Unpinning waits for every stream.
            self.blocking_pool.start(move || drop(fence_page));
        }
    }
}
