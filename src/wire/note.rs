//! A *note* is a notification as it travels: the message, its sender's name, the name's length in
//! two bytes, and a tag in eight.
//!
//! The control plane sends notes as a numbered stream. A worker sends the note of a request on the
//! fast path by itself, and if that is not confirmed soon, it goes again in the stream. Such a note has
//! a tag, by which the target delivers it only once.

use std::num::NonZeroU64;

use super::{HEAD_BYTES, MAX_NAME_BYTES, MIN_MESSAGE_BYTES};

pub(crate) const MAX_NOTIFICATION_BYTES: usize = 16 << 20;
pub(crate) const MAX_NOTE_BYTES: usize =
    MAX_NOTIFICATION_BYTES + MAX_NAME_BYTES + 2 + NoteTag::BYTES;
/// A note with a tag fits one message on any lane.
pub(crate) const MAX_TAGGED_NOTE_BYTES: usize = MIN_MESSAGE_BYTES as usize - HEAD_BYTES;

/// A slot and a number. A sender has at most one running request in each slot, and its numbers rise,
/// so the target needs to remember only the highest in each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct NoteTag(NonZeroU64);

impl NoteTag {
    pub const SLOTS: usize = 16;
    pub const BYTES: usize = 8;

    pub fn new(slot: usize, number: u64) -> Option<Self> {
        Self::from_bits(number * Self::SLOTS as u64 + slot as u64)
    }

    pub fn from_bits(bits: u64) -> Option<Self> {
        NonZeroU64::new(bits).map(Self)
    }

    /// The tag that ends `bytes`, which are a note or only its tag.
    pub fn at_end_of(bytes: &[u8]) -> Option<Self> {
        Self::from_bits(u64::from_le_bytes(*bytes.last_chunk()?))
    }

    pub fn to_bits(self) -> u64 {
        self.0.get()
    }

    pub fn slot(self) -> usize {
        (self.0.get() % Self::SLOTS as u64) as usize
    }

    pub fn number(self) -> u64 {
        self.0.get() / Self::SLOTS as u64
    }
}

/// Makes a note without a tag.
pub(crate) fn encode_note(sender: &str, message: &[u8]) -> Vec<u8> {
    let mut note = Vec::with_capacity(message.len() + sender.len() + 2 + NoteTag::BYTES);
    note.extend_from_slice(message);
    note.extend_from_slice(sender.as_bytes());
    note.extend_from_slice(&(sender.len() as u16).to_le_bytes());
    note.extend_from_slice(&[0; NoteTag::BYTES]);
    note
}

pub(crate) fn tag_note(note: &mut [u8], tag: NoteTag) {
    if let Some(end) = note.last_chunk_mut() {
        *end = tag.to_bits().to_le_bytes();
    }
}

/// Returns the sender's name, the message and the tag.
pub(crate) fn decode_note(mut note: Vec<u8>) -> Option<(String, Vec<u8>, Option<NoteTag>)> {
    let (rest, tag) = note.split_last_chunk::<{ NoteTag::BYTES }>()?;
    let (rest, name_len) = rest.split_last_chunk()?;
    let message_len = rest.len().checked_sub(u16::from_le_bytes(*name_len).into())?;
    let (sender, tag) =
        (String::from_utf8_lossy(&rest[message_len..]).into_owned(), NoteTag::at_end_of(tag));
    note.truncate(message_len);
    Some((sender, note, tag))
}
