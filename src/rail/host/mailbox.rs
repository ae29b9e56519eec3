//! A rail's message queue in a shared-memory file, to which the processes of one host send.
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

/// The sizes of the mailbox parts that differ between rails.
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

/// A mailbox's id, and the token that grants access to it.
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
pub(super) enum MessageKind {
    /// The first message of a link.
    Open,
    Message,
    /// The link has been closed.
    Close,
}

/// A message's kind, link and sender.
#[derive(Clone, Copy)]
pub(super) struct Label {
    pub kind: MessageKind,
    pub nonce: u64,
    pub sender: Address,
}

#[repr(C, align(64))]
struct SlotHeader {
    /// The id of the sender's own mailbox, or zero if the slot is free.
    holder: AtomicU64,
    token: AtomicU64,
    ticket: AtomicU64,
    nonce: AtomicU64,
    kind: AtomicU64,
    len: AtomicU64,
    /// The nonce of a link whose sender has cancelled its writes.
    withdrawn: AtomicU64,
}

#[repr(C)]
struct Header {
    slots: [SlotHeader; SLOTS],
    /// One bit for each slot that waits to be read.
    ready: AtomicU64,
    tickets: AtomicU64,
    asleep: AtomicU64,
    notified: AtomicU64,
    /// The access token, or zero once the owner has closed the mailbox.
    token: AtomicU64,
}

const _: () = assert!(size_of::<Header>() <= HEADER_BYTES);

/// The bytes that are free for more mailboxes.
pub(super) fn room() -> io::Result<u64> {
    let status = rustix::fs::statvfs(DIRECTORY)?;
    // A file system without a limit reports zero blocks.
    Ok(if status.f_blocks == 0 { u64::MAX } else { status.f_bavail * status.f_frsize })
}

/// A mapping of our own or a peer's mailbox.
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
        // Root could open another user's mailbox, but that user could not reply.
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

    /// The address of the rkey table, whose layout is up to the rail. It starts zeroed.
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
        // SAFETY: we have just claimed the slot.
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
        self.wake();
    }

    /// Cancels the messages of a link that is about to close. Unlike `Close`, this needs no free slot.
    pub fn withdraw(&self, nonce: u64) {
        let its = self.header().slots.iter().filter(|slot| slot.nonce.load(Relaxed) == nonce);
        its.for_each(|slot| slot.withdrawn.store(nonce, SeqCst));
    }

    /// Wakes the owner for something other than a message.
    pub fn notify(&self) {
        self.header().notified.store(1, SeqCst);
        self.wake();
    }

    fn wake(&self) {
        let asleep = &self.header().asleep;
        if asleep.load(SeqCst) != 0 && asleep.swap(0, SeqCst) != 0 {
            // Opened anew each time, so that a peer costs no descriptor.
            let _ = options()
                .open(path(self.address.id, "-bell"))
                .and_then(|mut wake_pipe| wake_pipe.write(&[0]));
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
    wake_pipe: File,
    armed: bool,
    files: [Unlink; 2],
    _lock: (Claim, File),
}

impl OwnMailbox {
    pub fn create(layout: MailboxLayout) -> io::Result<Self> {
        let address = Address { id: presence::new_id(), token: process::random() };
        let (main, wake_pipe) = (path(address.id, ""), path(address.id, "-bell"));
        let file = options().create_new(true).open(&main)?;
        let files = [Unlink(wake_pipe.clone()), Unlink(main.clone())];
        // The lock gets its own open file, or a forked child's mapping would hold it too.
        let open = || options().open(main).map(|lock| (Claim::new(lock.as_raw_fd()), lock));
        let lock = fork::delayed(open)?;
        files::lock(&lock.1)?;
        files::allocate(&file, layout.len())?;
        files::make_pipe(&wake_pipe)?;
        let mailbox =
            Mailbox { address, arena: Arena::new(Pages::shared(&file, layout.len())?), layout };
        mailbox.header().token.store(address.token, Release);
        Ok(Self {
            mailbox: Arc::new(mailbox),
            wake_pipe: options().open(&wake_pipe)?,
            armed: false,
            files,
            _lock: lock,
        })
    }

    /// Whether peers can still find the mailbox. If its wake pipe has been removed, the mailbox's
    /// file is removed too, so that peers notice.
    pub fn is_intact(&self) -> bool {
        let [wake_pipe, main] = &self.files;
        let is_there = |Unlink(path): &Unlink| path.try_exists().unwrap_or(true);
        if !is_there(wake_pipe) {
            let _ = fs::remove_file(&main.0);
        }
        is_there(main)
    }

    /// Takes the ready messages, each sender's in order. Returns whether a peer called `notify`.
    pub fn collect(&mut self, messages: &mut Vec<(u64, Label, MessageBuffer)>) -> bool {
        let header = self.mailbox.header();
        if std::mem::take(&mut self.armed) && header.asleep.swap(0, SeqCst) == 0 {
            let _ = self.wake_pipe.read(&mut [0; 64]);
        }
        let take =
            |word: &AtomicU64| if word.load(Relaxed) == 0 { 0 } else { word.swap(0, SeqCst) };
        for index in crate::sys::bits::members(take(&header.ready)) {
            let slot = &header.slots[index];
            let kinds = [MessageKind::Open, MessageKind::Message, MessageKind::Close];
            let kind =
                kinds.get(slot.kind.load(Relaxed) as usize).copied().unwrap_or(MessageKind::Close);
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
        take(&header.notified) != 0
    }

    /// The descriptor that signals the next message, or `None` if one waits already.
    pub fn arm(&mut self) -> Option<RawFd> {
        let header = self.mailbox.header();
        // A sender that saw us asleep last time may have written only after we drained the pipe.
        let _ = self.wake_pipe.read(&mut [0; 64]);
        self.armed = true;
        header.asleep.store(1, SeqCst);
        (header.ready.load(SeqCst) | header.notified.load(SeqCst) == 0)
            .then(|| self.wake_pipe.as_raw_fd())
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
