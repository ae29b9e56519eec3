//! The pages that an importer shares with its exporters.

use std::fs::File;
use std::io;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crate::device::{Device, DeviceError, Pinned, Runtime};
use crate::sys::files;
use crate::sys::pages::Pages;
use crate::sys::sync::lock;

/// The limit on streams over all of an importer's GPUs.
pub(super) const MAX_STREAMS: usize = 254;
const WORDS: usize = MAX_STREAMS + 2;
const BYTES: usize = WORDS * size_of::<u64>();

#[derive(Debug)]
struct Words(Pages);

impl Words {
    fn create() -> io::Result<(Self, File)> {
        let file = files::anonymous(BYTES)?;
        Ok((Self::open(&file)?, file))
    }

    fn open(file: &File) -> io::Result<Self> {
        if file.metadata()?.len() != BYTES as u64 {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Pages::shared(file, BYTES).map(Self)
    }

    fn all(&self) -> &[AtomicU64; WORDS] {
        // SAFETY: the mapping has that size, and any bytes are valid.
        unsafe { &*(self.0.address() as *const _) }
    }
}

/// The last completed ticket of each of an importer's streams, written by the GPU.
#[derive(Debug)]
pub(super) struct FencePage {
    /// Declared first, so that the page is unpinned before it is unmapped.
    pins: Mutex<Vec<(Runtime, Pinned)>>,
    words: Words,
    pub file: File,
}

impl FencePage {
    pub fn create() -> io::Result<Self> {
        Words::create().map(|(words, file)| Self { pins: Mutex::default(), words, file })
    }

    pub fn open(file: File) -> io::Result<Self> {
        Ok(Self { pins: Mutex::default(), words: Words::open(&file)?, file })
    }

    /// The address of a stream's word, which is pinned for the device.
    pub fn counter(&self, stream: usize, device: &Device) -> Result<usize, DeviceError> {
        let (mut pins, Words(pages)) = (lock(&self.pins), &self.words);
        if !pins.iter().any(|(runtime, _)| *runtime == device.runtime()) {
            // SAFETY: the page outlives the pin, and each stream's timeline holds the fence page.
            pins.push((device.runtime(), unsafe { device.pin(pages.address(), pages.len()) }?));
        }
        Ok(self.words.all()[stream].as_ptr() as usize)
    }

    pub fn has_passed(&self, claims: &Claims) -> bool {
        claims.iter().all(|&(stream, ticket)| self.words.all()[stream].load(SeqCst) >= ticket)
    }
}

/// Streams, each with the ticket of its last launch in one exporter's memory.
pub(super) type Claims = Vec<(usize, u64)>;

/// The launch claims and revocation counts that one importer and one exporter share.
pub(super) struct RevocationPage(Words);

impl RevocationPage {
    pub fn create() -> io::Result<(Self, File)> {
        Words::create().map(|(words, file)| (Self(words), file))
    }

    pub fn open(file: &File) -> io::Result<Self> {
        Words::open(file).map(Self)
    }

    /// The count of revocations. The importer launches nothing until it has applied them all.
    pub fn revoked(&self) -> &AtomicU64 {
        &self.0.all()[MAX_STREAMS]
    }

    /// The count of revocations for which the importer has finished unmapping.
    pub fn unmapped(&self) -> &AtomicU64 {
        &self.0.all()[MAX_STREAMS + 1]
    }

    /// Whether the launch with `ticket` may proceed, using mappings that were looked up when
    /// `applied` revocations had been applied.
    pub fn claim(&self, stream: usize, ticket: u64, applied: u64) -> bool {
        let claim = &self.0.all()[stream];
        let earlier = claim.swap(ticket, SeqCst);
        let is_current = self.revoked().load(SeqCst) == applied;
        if !is_current {
            claim.store(earlier, SeqCst);
        }
        is_current
    }

    /// After a revocation, the claims cover every launch that can still reach the region.
    pub fn claims(&self) -> Claims {
        let tickets = self.0.all()[..MAX_STREAMS].iter().map(|claim| claim.load(SeqCst));
        tickets.enumerate().filter(|&(_, ticket)| ticket > 0).collect()
    }

    /// Whether the claimed launches have ended. A retracted claim falls back to the previous ticket.
    pub fn is_settled(&self, claims: &mut Claims, fence_page: &FencePage) -> bool {
        for (stream, ticket) in claims.iter_mut() {
            *ticket = self.0.all()[*stream].load(SeqCst).min(*ticket);
        }
        fence_page.has_passed(claims)
    }
}

/// Polls with backoff until `is_over`, which gets the time waited so far.
pub(super) fn wait_until(mut is_over: impl FnMut(Duration) -> bool) {
    let began = Instant::now();
    while !is_over(began.elapsed()) {
        let pause = began.elapsed() / 8;
        std::thread::sleep(pause.clamp(Duration::from_micros(20), Duration::from_millis(2)));
    }
}

#[test]
fn a_launch_is_either_refused_or_waited_for() {
    let (fence_page, (importer, file)) =
        (FencePage::create().unwrap(), RevocationPage::create().unwrap());
    let exporter = RevocationPage::open(&file).unwrap();
    assert!(importer.claim(3, 7, 0));
    exporter.revoked().fetch_add(1, SeqCst);
    let mut claims = exporter.claims();
    assert!(!importer.claim(3, 8, 0) && !exporter.is_settled(&mut claims, &fence_page));
    fence_page.words.all()[3].store(7, SeqCst);
    // A claim that the exporter read just before the importer retracted it.
    claims[0].1 = 8;
    assert!(exporter.is_settled(&mut claims, &fence_page));
    assert!(importer.claim(3, 8, 1));
}
