//! A file in shared memory through which the processes of one host send a rail messages.
//!
//! Senders claim a slot, fill it in place and mark it ready. No lock is involved, so a sender that
//! is suspended or killed ties up only the slots that it holds.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::presence::{self, DIRECTORY, is_alive, options, path};
use crate::rail::buffer::{Arena, MessageBuffer};
use crate::sys::descriptors::Claim;
use crate::sys::files::Unlink;
use crate::sys::pages::Pages;
use crate::sys::{files, fork, process};
use crate::wire::RailAddress;

const HEADER_BYTES: usize = 8192;
const SLOTS: usize = 64;
const SMALL_SLOTS: usize = 48;
pub(super) const SMALL_BYTES: usize = 4096;

/// The sizes of the parts that differ between rails.
#[derive(Clone, Copy)]
pub(super) struct MailboxLayout {
    pub large_bytes: usize,
    pub rkey_table_bytes: usize,
}

impl MailboxLayout {
    fn offset(self, slot: usize) -> usize {
        HEADER_BYTES
            + slot.min(SMALL_SLOTS) * SMALL_BYTES
            + slot.saturating_sub(SMALL_SLOTS) * self.large_bytes
    }

    pub fn len(self) -> usize {
        self.offset(SLOTS) + self.rkey_table_bytes
    }
}

/// Enough to find a mailbox and to be let in.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Address {
    pub id: u64,
    pub token: u64,
}

impl From<&RailAddress> for Address {
    fn from(address: &RailAddress) -> Self {
        let id = address.endpoint.first_chunk().map_or(0, |id| u64::from_le_bytes(*id));
        Self { id, token: address.token }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// The first message of a link.
    Hello,
    Message,
    /// The link has been closed.
    Goodbye,
}

/// Says where a message came from.
#[derive(Clone, Copy)]
pub(super) struct Label {
    pub kind: Purpose,
    pub nonce: u64,
    pub sender: Address,
}

#[repr(C, align(64))]
struct Pigeonhole {
    /// The id of the sender's own mailbox, or zero if the slot is free.
    holder: AtomicU64,
    token: AtomicU64,
    ticket: AtomicU64,
    nonce: AtomicU64,
    kind: AtomicU64,
    len: AtomicU64,
    /// The nonce of a link whose sender no longer wants its writes carried out.
    withdrawn: AtomicU64,
}

#[repr(C)]
struct Header {
    slots: [Pigeonhole; SLOTS],
    /// One bit for each slot that waits to be read.
    ready: AtomicU64,
    tickets: AtomicU64,
    asleep: AtomicU64,
    nudged: AtomicU64,
    /// Zero once the owner has closed it.
    token: AtomicU64,
}

const _: () = assert!(size_of::<Header>() <= HEADER_BYTES);

/// The bytes that are free for more mailboxes.
pub(super) fn room() -> io::Result<u64> {
    let status = rustix::fs::statvfs(DIRECTORY)?;
    // A file system without a limit says that it has no blocks.
    Ok(if status.f_blocks == 0 { u64::MAX } else { status.f_bavail * status.f_frsize })
}

/// A mailbox, ours or another's, as mapped here.
pub(super) struct Mailbox {
    pub address: Address,
    pub arena: Arc<Arena>,
    layout: MailboxLayout,
}

impl Mailbox {
    pub fn open(address: Address, layout: MailboxLayout) -> io::Result<Self> {
        let file = options().open(path(address.id, ""))?;
        let gone = || io::Error::from(io::ErrorKind::NotFound);
        let status = file.metadata()?;
        // Root could open it, but its owner could not answer.
        if status.uid() != rustix::process::geteuid().as_raw() {
            return Err(io::ErrorKind::PermissionDenied.into());
        } else if status.len() != layout.len() as u64 {
            return Err(gone());
        }
        let mailbox =
            Self { address, arena: Arena::new(Pages::shared(&file, layout.len())?), layout };
        if mailbox.is_open() { Ok(mailbox) } else { Err(gone()) }
    }

    fn header(&self) -> &Header {
        header_of(&self.arena)
    }

    /// The address of the part that the rail may lay out as it likes. It starts as zeroes.
    pub fn rkey_table(&self) -> usize {
        self.arena.pages.address() + self.layout.offset(SLOTS)
    }

    pub fn is_open(&self) -> bool {
        self.header().token.load(Acquire) == self.address.token
    }

    fn capacity(&self, slot: usize) -> usize {
        self.layout.offset(slot + 1) - self.layout.offset(slot)
    }

    /// # Safety
    ///
    /// The slot has been claimed by, or handed to, the caller.
    unsafe fn buffer(&self, slot: usize, len: usize) -> MessageBuffer {
        let address = self.arena.pages.address() + self.layout.offset(slot);
        // SAFETY: the caller's promise, and the length is cut to the slot.
        unsafe { MessageBuffer::new(&self.arena, slot, address, len.min(self.capacity(slot))) }
    }

    /// Claims a slot, unless `sender` already holds as many as are free.
    pub fn claim(&self, sender: u64, len: usize) -> Option<MessageBuffer> {
        let slots = &self.header().slots;
        let class = if len <= SMALL_BYTES { 0..SMALL_SLOTS } else { SMALL_SLOTS..SLOTS };
        let (mut held, mut free) = (0, 0);
        for slot in class.clone() {
            let holder = slots[slot].holder.load(Relaxed);
            held += usize::from(holder == sender);
            free += usize::from(holder == 0);
            if free > SLOTS - SMALL_SLOTS + held {
                break;
            }
        }
        let claimed = |&slot: &usize| {
            len <= self.capacity(slot)
                && slots[slot].holder.compare_exchange(0, sender, Acquire, Relaxed).is_ok()
        };
        let slot = class.take_while(|_| held < free).find(claimed)?;
        // SAFETY: we have just claimed it.
        Some(unsafe { self.buffer(slot, len) })
    }

    pub fn deliver(&self, buffer: MessageBuffer, label: Label) {
        let header = self.header();
        let slot = &header.slots[buffer.slot];
        slot.token.store(label.sender.token, Relaxed);
        slot.nonce.store(label.nonce, Relaxed);
        slot.kind.store(label.kind as u64, Relaxed);
        slot.len.store(buffer.bytes().len() as u64, Relaxed);
        slot.ticket.store(header.tickets.fetch_add(1, Relaxed), Relaxed);
        header.ready.fetch_or(1 << buffer.slot, SeqCst);
        self.ring();
    }

    /// Marks the messages of a link that is about to close. It needs no free slot, as a goodbye does.
    pub fn withdraw(&self, nonce: u64) {
        let its = self.header().slots.iter().filter(|slot| slot.nonce.load(Relaxed) == nonce);
        its.for_each(|slot| slot.withdrawn.store(nonce, SeqCst));
    }

    /// Tells the owner that something other than a message needs its attention.
    pub fn nudge(&self) {
        self.header().nudged.store(1, SeqCst);
        self.ring();
    }

    fn ring(&self) {
        let asleep = &self.header().asleep;
        if asleep.load(SeqCst) != 0 && asleep.swap(0, SeqCst) != 0 {
            // Opened anew each time, so that a peer costs no descriptor.
            let _ = options()
                .open(path(self.address.id, "-bell"))
                .and_then(|mut bell| bell.write(&[0]));
        }
    }
}

fn header_of(arena: &Arena) -> &Header {
    // SAFETY: a mailbox's arena starts with a header, which is all atomics and valid as any bytes.
    unsafe { &*(arena.pages.address() as *const Header) }
}

/// Frees the slot of a buffer that came from a mailbox.
pub(super) fn free(buffer: MessageBuffer) {
    header_of(&buffer.arena).slots[buffer.slot].holder.store(0, Release);
}

/// Whether the sender of a message that came from a mailbox has withdrawn it.
pub(super) fn is_withdrawn(buffer: &MessageBuffer) -> bool {
    let slot = &header_of(&buffer.arena).slots[buffer.slot];
    slot.withdrawn.load(SeqCst) == slot.nonce.load(Relaxed)
}

/// Our own mailbox.
pub(super) struct OwnMailbox {
    pub mailbox: Arc<Mailbox>,
    bell: File,
    armed: bool,
    files: [Unlink; 2],
    _lock: (Claim, File),
}

impl OwnMailbox {
    pub fn create(layout: MailboxLayout) -> io::Result<Self> {
        let address = Address { id: presence::new_id(), token: process::random() };
        let (main, bell) = (path(address.id, ""), path(address.id, "-bell"));
        let file = options().create_new(true).open(&main)?;
        let files = [Unlink(bell.clone()), Unlink(main.clone())];
        // Opened apart, since a forked child's mapping would hold the lock too.
        let open = || options().open(main).map(|lock| (Claim::new(lock.as_raw_fd()), lock));
        let lock = fork::delayed(open)?;
        files::lock(&lock.1)?;
        files::allocate(&file, layout.len())?;
        files::make_pipe(&bell)?;
        let mailbox =
            Mailbox { address, arena: Arena::new(Pages::shared(&file, layout.len())?), layout };
        mailbox.header().token.store(address.token, Release);
        Ok(Self {
            mailbox: Arc::new(mailbox),
            bell: options().open(&bell)?,
            armed: false,
            files,
            _lock: lock,
        })
    }

    /// Whether others can still find it. If they could not wake us, that is made plain to them.
    pub fn is_intact(&self) -> bool {
        let [bell, main] = &self.files;
        let is_there = |Unlink(path): &Unlink| path.try_exists().unwrap_or(true);
        if !is_there(bell) {
            let _ = fs::remove_file(&main.0);
        }
        is_there(main)
    }

    /// Hands over the messages that wait, each sender's in order. Says whether we were nudged.
    pub fn collect(&mut self, messages: &mut Vec<(u64, Label, MessageBuffer)>) -> bool {
        let header = self.mailbox.header();
        if std::mem::take(&mut self.armed) && header.asleep.swap(0, SeqCst) == 0 {
            let _ = self.bell.read(&mut [0; 64]);
        }
        let take =
            |word: &AtomicU64| if word.load(Relaxed) == 0 { 0 } else { word.swap(0, SeqCst) };
        for index in crate::sys::bits::members(take(&header.ready)) {
            let slot = &header.slots[index];
            let kinds = [Purpose::Hello, Purpose::Message, Purpose::Goodbye];
            let kind =
                kinds.get(slot.kind.load(Relaxed) as usize).copied().unwrap_or(Purpose::Goodbye);
            let sender = Address {
                id: slot.holder.swap(self.mailbox.address.id, Relaxed),
                token: slot.token.load(Relaxed),
            };
            // SAFETY: its sender has handed the slot over.
            let buffer = unsafe { self.mailbox.buffer(index, slot.len.load(Relaxed) as usize) };
            messages.push((
                slot.ticket.load(Relaxed),
                Label { kind, nonce: slot.nonce.load(Relaxed), sender },
                buffer,
            ));
        }
        messages.sort_unstable_by_key(|(ticket, ..)| *ticket);
        take(&header.nudged) != 0
    }

    /// The descriptor that signals the next message, or `None` if one waits already.
    pub fn arm(&mut self) -> Option<RawFd> {
        let header = self.mailbox.header();
        // A sender that saw us asleep last time may have rung only after we had looked.
        let _ = self.bell.read(&mut [0; 64]);
        self.armed = true;
        header.asleep.store(1, SeqCst);
        (header.ready.load(SeqCst) | header.nudged.load(SeqCst) == 0).then(|| self.bell.as_raw_fd())
    }

    /// Frees the slots that senders had claimed when they died.
    pub fn reclaim(&self) {
        let header = self.mailbox.header();
        for (index, slot) in header.slots.iter().enumerate() {
            let holder = slot.holder.load(Relaxed);
            if ![0, self.mailbox.address.id].contains(&holder)
                && !is_alive(holder)
                && header.ready.load(SeqCst) >> index & 1 == 0
            {
                let _ = slot.holder.compare_exchange(holder, 0, Relaxed, Relaxed);
            }
        }
    }
}

impl Drop for OwnMailbox {
    fn drop(&mut self) {
        self.mailbox.header().token.store(0, SeqCst);
    }
}
