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

/// Over all of an importer's GPUs.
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

/// For each of an importer's streams, the last ticket that it has passed. The GPU writes it.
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
            // SAFETY: the page outlives the pin, and each stream's timeline keeps the board.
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

/// What one importer and one exporter know of each other at every instant.
pub(super) struct RevocationPage(Words);

impl RevocationPage {
    pub fn create() -> io::Result<(Self, File)> {
        Words::create().map(|(words, file)| (Self(words), file))
    }

    pub fn open(file: &File) -> io::Result<Self> {
        Words::open(file).map(Self)
    }

    /// How many regions have been revoked. Nothing is launched until the importer has heard of all.
    pub fn revoked(&self) -> &AtomicU64 {
        &self.0.all()[MAX_STREAMS]
    }

    /// For how many of those the importer has unmapped what it no longer needs.
    pub fn unmapped(&self) -> &AtomicU64 {
        &self.0.all()[MAX_STREAMS + 1]
    }

    /// Says whether the launch that is to have `ticket` may go ahead, with mappings that were looked
    /// up when `heard` revocations had been dealt with.
    pub fn claim(&self, stream: usize, ticket: u64, heard: u64) -> bool {
        let claim = &self.0.all()[stream];
        let earlier = claim.swap(ticket, SeqCst);
        let is_current = self.revoked().load(SeqCst) == heard;
        if !is_current {
            claim.store(earlier, SeqCst);
        }
        is_current
    }

    /// Called after a revocation, it gives every launch that can still reach the region.
    pub fn claims(&self) -> Claims {
        let tickets = self.0.all()[..MAX_STREAMS].iter().map(|claim| claim.load(SeqCst));
        tickets.enumerate().filter(|&(_, ticket)| ticket > 0).collect()
    }

    /// Whether those launches have ended. A claim that has been taken back stands for the one before.
    pub fn is_settled(&self, claims: &mut Claims, fence_page: &FencePage) -> bool {
        for (stream, ticket) in claims.iter_mut() {
            *ticket = self.0.all()[*stream].load(SeqCst).min(*ticket);
        }
        fence_page.has_passed(claims)
    }
}

/// Polls, ever more rarely, until `is_over`, which is told how long that has taken.
pub(super) fn wait_until(mut is_over: impl FnMut(Duration) -> bool) {
    let began = Instant::now();
    while !is_over(began.elapsed()) {
        let nap = began.elapsed() / 8;
        std::thread::sleep(nap.clamp(Duration::from_micros(20), Duration::from_millis(2)));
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
    // One that was seen in the instant before it was refused.
    claims[0].1 = 8;
    assert!(exporter.is_settled(&mut claims, &fence_page));
    assert!(importer.claim(3, 8, 1));
}
