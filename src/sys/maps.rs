//! What kind of memory lies behind an address, and copies that survive a bad page.

use std::io;
use std::ops::Range;
use std::sync::Mutex;
use std::time::Instant;

use super::fork::PerProcess;
use crate::sync::lock;

/// Reading the list of mappings takes at most one part in this many of the time.
const REUSE_FACTOR: u32 = 20;

/// What holds for every page of a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Protection {
    pub is_readable: bool,
    pub is_writable: bool,
    /// No file is behind it that could be cut short, or run out of room.
    pub is_resident: bool,
}

impl Protection {
    pub const PLAIN: Self = Self { is_readable: true, is_writable: true, is_resident: true };

    fn and(self, other: Self) -> Self {
        Self {
            is_readable: self.is_readable && other.is_readable,
            is_writable: self.is_writable && other.is_writable,
            is_resident: self.is_resident && other.is_resident,
        }
    }
}

#[derive(Default)]
struct Mappings(Vec<(Range<usize>, Protection)>);

impl Mappings {
    fn parse(text: &str) -> Self {
        let parse_line = |line: &str| {
            let mut fields = line.split_ascii_whitespace();
            let (start, end) = fields.next()?.split_once('-')?;
            let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).ok());
            let (modes, name) = (fields.next()?, fields.nth(3).unwrap_or_default());
            let in_memory = ["/dev/", "/memfd:", "/SYSV", "/anon_hugepage"];
            let protection = Protection {
                is_readable: modes.contains('r'),
                is_writable: modes.contains('w'),
                is_resident: !name.starts_with('/')
                    || in_memory.iter().any(|prefix| name.starts_with(prefix)),
            };
            Some((start?..end?, protection))
        };
        Self(text.lines().filter_map(parse_line).collect())
    }

    /// `None` if the range has a hole.
    fn protection(&self, Range { mut start, end }: Range<usize>) -> Option<Protection> {
        let mut found = Protection::PLAIN;
        let first = self.0.partition_point(|(range, _)| range.end <= start);
        for (range, protection) in &self.0[first..] {
            range.contains(&start).then_some(())?;
            (start, found) = (range.end, found.and(*protection));
            if start >= end {
                return Some(found);
            }
        }
        None
    }
}

/// The pages that are mapped and are not private and writable. A growing heap leaves it as it is.
fn unusual_pages() -> Option<u64> {
    let sizes = std::fs::read_to_string("/proc/self/statm").ok()?;
    let field = |number| sizes.split(' ').nth(number)?.parse::<u64>().ok();
    field(0)?.checked_sub(field(5)?)
}

/// The range is mapped. Where the kernel does not say how, it is taken to be plain.
pub(crate) fn protection(address: usize, len: usize) -> Protection {
    // A list has to serve many registrations in a row, since it takes milliseconds to read.
    static RECENT: PerProcess<Mutex<Option<(Mappings, u64, Instant)>>> = PerProcess::new();
    let (mut recent, began) = (lock(RECENT.get()), Instant::now());
    let Some(pages) = unusual_pages() else { return Protection::PLAIN };
    let current = recent.as_ref().filter(|(_, then, until)| *then == pages && began < *until);
    current.and_then(|(list, ..)| list.protection(address..address + len)).unwrap_or_else(|| {
        let text = std::fs::read("/proc/self/maps").unwrap_or_default();
        let list = Mappings::parse(&String::from_utf8_lossy(&text));
        let (list, ..) = recent.insert((list, pages, began + REUSE_FACTOR * began.elapsed()));
        list.protection(address..address + len).unwrap_or(Protection::PLAIN)
    })
}

/// Has the kernel copy from the pieces to `packed`, or back. A bad page is then `EFAULT`.
///
/// # Safety
///
/// No reference points into the pieces, whose total is the length of `packed`.
pub(crate) unsafe fn copy_carefully(
    mut pieces: impl Iterator<Item = (usize, usize)>,
    mut packed: &mut [u8],
    gathers: bool,
) -> io::Result<()> {
    // The kernel pins only the remote side, so that is the contiguous one.
    let call = if gathers { libc::process_vm_writev } else { libc::process_vm_readv };
    let vector = |(address, iov_len)| libc::iovec { iov_base: address as *mut _, iov_len };
    while !packed.is_empty() {
        let some: Vec<_> = pieces.by_ref().take(libc::UIO_MAXIOV as usize).map(vector).collect();
        let len = some.iter().map(|piece| piece.iov_len).sum();
        let part = vector((packed.as_mut_ptr() as usize, len));
        // SAFETY: the caller's promise.
        match unsafe { call(libc::getpid(), some.as_ptr(), some.len() as _, &part, 1, 0) } {
            -1 => return Err(io::Error::last_os_error()),
            copied if copied as usize == len && !some.is_empty() => packed = &mut packed[len..],
            _ => return Err(io::Error::from_raw_os_error(libc::EFAULT)),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_has_what_all_its_mappings_have() {
        let list = Mappings::parse(
            "1000-2000 rw-p 00000000 00:00 0\n\
             2000-3000 rw-s 00000000 00:01 7    /dev/zero (deleted)\n\
             3000-4000 rw-p 00000000 08:01 8    /models/my weights.bin\n\
             4000-5000 r--p 00000000 00:00 0    [anon:x]\n\
             6000-7000 ---p 00000000 00:00 0\n",
        );
        let flags = |range| {
            list.protection(range).map(|it| [it.is_readable, it.is_writable, it.is_resident])
        };
        assert_eq!(flags(0x1800..0x3000), Some([true; 3]));
        assert_eq!(flags(0x2fff..0x3001), Some([true, true, false]));
        assert_eq!(flags(0x4000..0x5000), Some([true, false, true]));
        assert_eq!(flags(0x6000..0x6001), Some([false, false, true]));
        assert_eq!([0..0x1001, 0x4000..0x6001, 0x6000..0x7001].map(flags), [None; 3]);
    }
}
