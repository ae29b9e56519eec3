//! Writes a stretch as a table for the kernel. `device::table` has the format.

use super::operation::{Mapped, RemoteSegment};
use crate::device::TableLeg;
use crate::plan::{Row, TinyMap};

const ROW_WORDS: usize = size_of::<Row>() / size_of::<u64>();

/// A table's legs. Its rows are written straight from the plan.
#[derive(Debug)]
pub(super) struct TableHead {
    legs: Vec<u64>,
    /// For each leg, whether its rows follow.
    has_rows: Vec<bool>,
    /// The size of the whole table.
    pub words: usize,
}

impl TableHead {
    pub fn new(mapped: &Mapped, remotes: &[RemoteSegment]) -> Self {
        let count = mapped.stretch.legs.len();
        let (mut words, mut known) = (count * TableLeg::WORDS, TinyMap::default());
        let (mut legs, mut has_rows) = (Vec::with_capacity(words), Vec::with_capacity(count));
        for (leg, remotes) in mapped.legs(remotes) {
            let (group, words_before) = (leg.group, words);
            // Legs that share their rows share them on the device too.
            let (rows, [first, gaps]) = known.get_or_insert_with(group.rows().as_ptr(), || {
                let strides = (!group.is_spanning()).then(|| group.strides()).flatten();
                words += if strides.is_none() { group.piece_count() * ROW_WORDS } else { 0 };
                (strides.is_none().then_some(words_before), strides.unwrap_or_default())
            });
            // Each segment is mapped by itself, so a spanning group's rows get their own remote bases.
            let bases = [leg.local as u64, if group.is_spanning() { 0 } else { remotes[0].base() }];
            let [local, remote] = [0, 1]
                .map(|side| bases[side].wrapping_add(group.origin[side]).wrapping_add(first[side]));
            let (start, end, pieces) =
                (leg.start, leg.start + group.bytes, group.piece_count() as u64);
            legs.extend(TableLeg { local, remote, start, end, pieces, rows, gaps }.words());
            has_rows.push(words > words_before);
        }
        Self { legs, has_rows, words }
    }

    /// Fills `room` with the table's words from `first_word` on. Both are whole rows.
    pub fn write(
        &self,
        mapped: &Mapped,
        remotes: &[RemoteSegment],
        first_word: usize,
        room: &mut [u64],
    ) {
        let with_rows = mapped.legs(remotes).zip(&self.has_rows).filter(|(_, has_rows)| **has_rows);
        let rows =
            with_rows.map(|((leg, remotes), _)| (leg.group.rows(), leg.group.slots(), remotes));
        let (mut skipped, mut room) = (first_word / ROW_WORDS, room.as_chunks_mut().0);
        for (rows, slots, remotes) in
            [(self.legs.as_chunks().0, &[][..], &[][..])].into_iter().chain(rows)
        {
            let from = skipped.min(rows.len());
            let (now, later) = room.split_at_mut(room.len().min(rows.len() - from));
            if slots.is_empty() {
                now.copy_from_slice(&rows[from..][..now.len()]);
            } else {
                for ((row, &[local, remote, end]), &slot) in
                    now.iter_mut().zip(&rows[from..]).zip(&slots[from..])
                {
                    *row = [local, remote.wrapping_add(remotes[slot as usize].base()), end];
                }
            }
            (skipped, room) = (skipped - from, later);
            if room.is_empty() {
                break;
            }
        }
    }
}
