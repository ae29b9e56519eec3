//! Sets of rails, lanes or slots, each as a 64-bit mask.

/// The members of a set, in ascending order.
#[inline]
pub(crate) fn members(mut set: u64) -> impl Iterator<Item = usize> + Clone {
    std::iter::from_fn(move || {
        let member = (set != 0).then(|| set.trailing_zeros() as usize)?;
        set &= set - 1;
        Some(member)
    })
}

/// The set of the indices at which `items` pass `test`.
#[inline]
pub(crate) fn set_of<T>(
    items: impl IntoIterator<Item = T>,
    mut test: impl FnMut(T) -> bool,
) -> u64 {
    items
        .into_iter()
        .take(64)
        .enumerate()
        .fold(0, |set, (place, item)| set | u64::from(test(item)) << place)
}

#[inline]
pub(crate) fn has(set: u64, member: usize) -> bool {
    member < 64 && set >> member & 1 == 1
}

/// How many members come before `member`.
#[inline]
pub(crate) fn rank(set: u64, member: usize) -> usize {
    (set & ((1 << member) - 1)).count_ones() as usize
}

/// `set`, or `other` if `set` is empty.
#[inline]
pub(crate) fn or_else(set: u64, other: u64) -> u64 {
    if set == 0 { other } else { set }
}
