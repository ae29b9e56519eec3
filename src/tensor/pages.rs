//! Which pages of the two sides' tensors a transfer pairs.

use rustc_hash::FxHashSet;

use super::layout::Layout;
use crate::error::{Error, Result};

pub(super) const SIDES: [&str; 2] = ["here", "at the peer"];

/// The pages that a transfer moves: indexes along one axis of every tensor, local and remote.
#[derive(Clone, Debug)]
pub struct Pages {
    pub(super) axis: isize,
    pub(super) numbers: [Vec<i64>; 2],
    /// The mask's length, for a side whose page numbers came from a mask.
    masks: [Option<usize>; 2],
}

/// A fast check for duplicate numbers, with rare false positives.
fn may_repeat(numbers: &[i64]) -> bool {
    let highest = numbers.iter().max().map_or(0, |&highest| highest as usize);
    let mut seen = vec![0u64; (highest / 64 + 1).min(16 * numbers.len()).next_power_of_two()];
    let mask = seen.len() - 1;
    numbers.iter().any(|&number| {
        let (word, bit) = (&mut seen[(number as usize / 64) & mask], 1 << (number % 64));
        std::mem::replace(word, *word | bit) & bit != 0
    })
}

impl Pages {
    /// Pairs each local page with the remote one at its position. A negative axis counts from the
    /// last.
    pub fn new(axis: isize, local: Vec<i64>, remote: Vec<i64>) -> Self {
        Self { axis, numbers: [local, remote], masks: [None; 2] }
    }

    /// Says that a side's numbers came from a mask of that length, which its tensors' axis must have.
    pub fn with_mask_lengths(self, local: Option<usize>, remote: Option<usize>) -> Self {
        Self { masks: [local, remote], ..self }
    }

    pub(super) fn axis_of(&self, layout: &Layout) -> Result<usize> {
        let count = layout.dimensions.len();
        let axis = if self.axis < 0 {
            count.checked_add_signed(self.axis)
        } else {
            Some(self.axis as usize)
        };
        axis.filter(|&axis| axis < count).ok_or_else(|| {
            Error::Mismatch(format!("{:?} has no axis {} for its pages", layout.name, self.axis))
        })
    }

    pub(super) fn check(&self, pairs: &[[&Layout; 2]]) -> Result<()> {
        let [here, there] = [0, 1].map(|side| self.numbers[side].len());
        if here != there {
            return Err(Error::Mismatch(format!(
                "there are {here} pages here, and {there} at the peer"
            )));
        }
        for (side, place) in SIDES.into_iter().enumerate() {
            let worst = self.numbers[side].iter().max_by_key(|&&page| page as u64);
            for layout in pairs.iter().map(|pair| pair[side]) {
                let (name, len) = (&layout.name, layout.dimensions[self.axis_of(layout)?].0);
                let fault = match (self.masks[side], worst) {
                    (Some(mask), _) if mask != len => format!("and the mask has {mask}"),
                    (_, Some(&page)) if page as u64 >= len as u64 => {
                        format!("so there is no page {page}")
                    }
                    _ => continue,
                };
                return Err(Error::Mismatch(format!("{name:?} has {len} pages {place}, {fault}")));
            }
        }
        Ok(())
    }

    /// As in NumPy, a page of `side` that is named twice gets the last value. No page number may be
    /// negative.
    pub(super) fn keep_last(&mut self, side: usize) {
        if may_repeat(&self.numbers[side]) {
            let mut seen = FxHashSet::default();
            let is_last: Vec<_> =
                self.numbers[side].iter().rev().map(|&it| seen.insert(it)).collect();
            for numbers in &mut self.numbers {
                let mut is_last = is_last.iter().rev();
                numbers.retain(|_| is_last.next() == Some(&true));
            }
        }
    }
}
