//! Copies that the kernel makes for us, so that a bad page is `EFAULT` and not a signal.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use super::cache::{self, LINE};
use super::files;

/// The most cache lines of a piece that are prefetched. The hardware prefetcher fetches the rest.
const LINES_AHEAD: usize = 4;

/// Copies between scattered pieces, each an address and a length, and contiguous bytes.
#[derive(Default)]
pub(crate) struct CheckedCopier {
    /// The pieces of one call, laid out as `iovec`s.
    batch: Vec<[usize; 2]>,
    /// A bounce file, used once a sandbox has forbidden the cross-process copy.
    bounce: Option<File>,
}

impl CheckedCopier {
    /// Copies from the pieces to `packed` if `gathers` is set, or else the other way.
    ///
    /// # Safety
    ///
    /// No reference points into pieces that are written. Their total is the length of `packed`.
    pub unsafe fn copy(
        &mut self,
        pieces: impl Iterator<Item = (usize, usize)>,
        mut packed: &mut [u8],
        gathers: bool,
    ) -> io::Result<()> {
        let mut pieces = pieces.filter(|&(_, len)| len > 0);
        while !packed.is_empty() {
            self.batch.clear();
            let mut total = 0;
            for (address, len) in pieces.by_ref().take(libc::UIO_MAXIOV as usize) {
                // The kernel would take a cache miss on each piece in turn. A prefetch never
                // faults.
                (address..address + len).step_by(LINE).take(LINES_AHEAD).for_each(cache::prefetch);
                self.batch.push([address, len]);
                total += len;
            }
            let split = packed.split_at_mut_checked(total).filter(|_| total > 0);
            let (part, rest) = split.ok_or(io::ErrorKind::InvalidInput)?;
            // SAFETY: the caller's promise.
            unsafe { self.copy_batch(part, gathers) }?;
            packed = rest;
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for `copy`, with the pieces in `batch`.
    unsafe fn copy_batch(&mut self, packed: &mut [u8], gathers: bool) -> io::Result<()> {
        let (pieces, count, len) = (self.batch.as_ptr().cast(), self.batch.len(), packed.len());
        let file = match &self.bounce {
            Some(file) => file,
            None => {
                // The kernel pins only the remote side, so that is the contiguous one.
                let call = if gathers { libc::process_vm_writev } else { libc::process_vm_readv };
                let remote = libc::iovec { iov_base: packed.as_mut_ptr().cast(), iov_len: len };
                // SAFETY: the caller's promise.
                match whole(unsafe { call(libc::getpid(), pieces, count as _, &remote, 1, 0) }, len)
                {
                    Err(error) if !is_bad_page(&error) => self.bounce.insert(files::anonymous(1)?),
                    result => return result,
                }
            }
        };
        if gathers {
            // SAFETY: the kernel only reads the pieces.
            whole(unsafe { libc::pwritev(file.as_raw_fd(), pieces, count as _, 0) }, len)?;
            file.read_exact_at(packed, 0)
        } else {
            file.write_all_at(packed, 0)?;
            // SAFETY: the caller's promise.
            whole(unsafe { libc::preadv(file.as_raw_fd(), pieces, count as _, 0) }, len)
        }
    }
}

/// A copy of `len` bytes that stops early has met a bad page.
fn whole(copied: isize, len: usize) -> io::Result<()> {
    match usize::try_from(copied) {
        Ok(copied) if copied == len => Ok(()),
        Ok(_) => Err(io::Error::from_raw_os_error(libc::EFAULT)),
        Err(_) => Err(io::Error::last_os_error()),
    }
}

pub(crate) fn is_bad_page(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EFAULT)
}

/// Whether a few bytes can be read now.
pub(crate) fn can_read(pieces: impl Iterator<Item = (usize, usize)>) -> bool {
    let pieces: smallvec::SmallVec<[_; 4]> = pieces.collect();
    let mut bytes = vec![0; pieces.iter().map(|(_, len)| len).sum()];
    // SAFETY: no piece is written, and `bytes` has their total.
    unsafe { CheckedCopier::default().copy(pieces.into_iter(), &mut bytes, true) }.is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::pages::Pages;

    #[test]
    fn both_ways_of_copying_move_every_piece_and_stop_at_a_bad_page() {
        const HALF: usize = 1 << 16;
        for bounce in [None, Some(files::anonymous(1).unwrap())] {
            let mut copier = CheckedCopier { bounce, ..CheckedCopier::default() };
            let file = files::anonymous(2 * HALF).unwrap();
            let pages = Pages::shared(&file, 2 * HALF).unwrap();
            file.set_len(HALF as u64).unwrap();
            // More pieces than one call takes, and some of them empty.
            let good = (0..3000).map(|index| (pages.address() + 20 * index, index % 17));
            let mut copy = |last: &[(usize, usize)], packed: &mut [u8], gathers| {
                // SAFETY: the pieces lie in `pages`, and each `packed` below has their total.
                unsafe { copier.copy(good.clone().chain(last.iter().copied()), packed, gathers) }
            };
            let total: usize = good.clone().map(|(_, len)| len).sum();
            for (offset, gathers) in
                [(HALF - 1, true), (HALF - 1, false), (HALF, true), (HALF, false)]
            {
                let result =
                    copy(&[(pages.address() + offset, 2)], &mut vec![0; total + 2], gathers);
                assert!(is_bad_page(&result.unwrap_err()));
            }
            let (mut sent, mut found) = (vec![0; total], vec![0; total]);
            fastrand::fill(&mut sent);
            copy(&[], &mut sent, false).and(copy(&[], &mut found, true)).unwrap();
            assert!(sent == found);
        }
    }
}
