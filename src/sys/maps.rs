//! What kind of memory lies behind an address.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileTypeExt;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::checked_copy;
use super::fork::PerProcess;
use crate::sys::sync::lock;

/// Reading `/proc/self/maps` may take at most one part in this many of the elapsed time.
const REUSE_FACTOR: u32 = 20;
/// The period over which `REUSE_FACTOR` applies, so that only a long series of registrations uses a
/// cached list, which may be stale.
const REUSE_PERIOD: Duration = Duration::from_secs(1);

/// The properties that every page of a range has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Protection {
    pub is_readable: bool,
    pub is_writable: bool,
    /// Whether an access cannot raise SIGBUS: no file backs the range that could be truncated or
    /// run out of room, and the range needs no huge page.
    pub is_resident: bool,
}

impl Protection {
    pub const PLAIN: Self = Self { is_readable: true, is_writable: true, is_resident: true };
    const UNKNOWN: Self = Self { is_resident: false, ..Self::PLAIN };
}

#[derive(Clone)]
struct Mapping {
    range: Range<usize>,
    is_readable: bool,
    is_writable: bool,
    name: String,
}

impl Mapping {
    /// Takes a line of `/proc/self/maps`.
    fn parse(line: &str) -> Option<Self> {
        let mut fields = line.splitn(6, ' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).ok());
        let (modes, name) = (fields.next()?, fields.nth(3).unwrap_or_default().trim_start());
        let [is_readable, is_writable] = ['r', 'w'].map(|mode| modes.contains(mode));
        Some(Self { range: start?..end?, is_readable, is_writable, name: name.into() })
    }

    /// Asks the kernel for the mapping at `address`, which needs Linux 6.11.
    fn query(maps: &File, address: usize) -> Option<Self> {
        /// `struct procmap_query`, which libc lacks.
        #[repr(C)]
        #[derive(Default)]
        struct Query {
            size: u64,
            query_flags: u64,
            query_addr: u64,
            vma_start: u64,
            vma_end: u64,
            vma_flags: u64,
            /// The page size, the offset, the inode and the device.
            unused: [u64; 4],
            vma_name_size: u32,
            build_id_size: u32,
            vma_name_addr: u64,
            build_id_addr: u64,
        }
        const PROCMAP_QUERY: u32 = 0xC068_6611;
        let mut name = [0u8; libc::PATH_MAX as usize];
        let mut query = Query {
            size: size_of::<Query>() as u64,
            query_addr: address as u64,
            vma_name_size: name.len() as u32,
            vma_name_addr: name.as_mut_ptr() as u64,
            ..Query::default()
        };
        // SAFETY: the kernel writes only the record, and no more of `name` than its size.
        (unsafe { libc::ioctl(maps.as_raw_fd(), PROCMAP_QUERY as _, &raw mut query) } == 0)
            .then_some(())?;
        let name = name.get(..query.vma_name_size.saturating_sub(1) as usize)?;
        Some(Self {
            range: query.vma_start as usize..query.vma_end as usize,
            is_readable: query.vma_flags & 1 != 0,
            is_writable: query.vma_flags & 2 != 0,
            name: String::from_utf8_lossy(name).into_owned(),
        })
    }

    /// Whether the mapping's pages below `end` can be accessed without SIGBUS.
    fn is_resident(&self, end: usize) -> bool {
        let name = self.name.as_str();
        if name == "/dev/zero (deleted)" || name.starts_with("[anon_shmem:") {
            // Anonymous shared memory keeps its first size, but `mremap` can map more than that.
            return checked_copy::can_read([(end.min(self.range.end) - 1, 1)].into_iter());
        }
        // A driver's memory, such as what a GPU runtime has pinned.
        let is_device = || std::fs::metadata(name).is_ok_and(|it| it.file_type().is_char_device());
        // The kernel names memfd, System V and huge page memory as files too.
        !name.starts_with('/') || (name.starts_with("/dev/") && is_device())
    }
}

/// Combines the mappings of a range. Returns `None` if `mapping_at` finds none for some address.
fn fold(
    Range { mut start, end }: Range<usize>,
    mapping_at: impl Fn(usize) -> Option<Mapping>,
) -> Option<Protection> {
    let mut found = Protection::PLAIN;
    while start < end {
        let mapping = mapping_at(start).filter(|mapping| mapping.range.contains(&start))?;
        found.is_readable &= mapping.is_readable;
        found.is_writable &= mapping.is_writable;
        found.is_resident = found.is_resident && mapping.is_resident(end);
        start = mapping.range.end;
    }
    Some(found)
}

struct Mappings(Vec<Mapping>);

impl Mappings {
    fn parse(text: &str) -> Self {
        Self(text.lines().filter_map(Mapping::parse).collect())
    }

    fn protection(&self, range: Range<usize>) -> Option<Protection> {
        fold(range, |at| self.0.get(self.0.partition_point(|it| it.range.end <= at)).cloned())
    }
}

/// The number of mapped pages that are not both private and writable. A change shows that the
/// cached list is stale, and a growing heap causes none.
fn non_data_pages() -> Option<u64> {
    let sizes = std::fs::read_to_string("/proc/self/statm").ok()?;
    let field = |number| sizes.split(' ').nth(number)?.parse::<u64>().ok();
    field(0)?.checked_sub(field(5)?)
}

fn queried(range: Range<usize>) -> Option<Protection> {
    let maps = File::open("/proc/self/maps").ok()?;
    fold(range, |address| Mapping::query(&maps, address))
}

fn listed(range: Range<usize>) -> Option<Protection> {
    // The list is cached for consecutive registrations, since it takes milliseconds to read.
    static RECENT: PerProcess<Mutex<Option<(Mappings, u64, Instant)>>> = PerProcess::new();
    let (mut recent, began, pages) = (lock(RECENT.get()), Instant::now(), non_data_pages()?);
    // The instant by which the time spent reading so far is back within `REUSE_FACTOR`.
    let due = recent.as_ref().map_or(began, |(.., due)| began.max(*due));
    let current =
        recent.as_ref().filter(|(_, then, _)| *then == pages && due > began + REUSE_PERIOD);
    current.and_then(|(list, ..)| list.protection(range.clone())).or_else(|| {
        let text = std::fs::read("/proc/self/maps").ok()?;
        let list = Mappings::parse(&String::from_utf8_lossy(&text));
        let due = due.min(began + REUSE_PERIOD) + REUSE_FACTOR * began.elapsed();
        recent.insert((list, pages, due)).0.protection(range)
    })
}

/// The protection of a mapped range. Where the kernel does not report it, any page is assumed able
/// to fault.
pub(crate) fn protection(address: usize, len: usize) -> Protection {
    let range = address..address + len;
    queried(range.clone()).or_else(|| listed(range)).unwrap_or(Protection::UNKNOWN)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::files;
    use crate::sys::pages::Pages;

    fn flags(found: Option<Protection>) -> Option<[bool; 3]> {
        found.map(|it| [it.is_readable, it.is_writable, it.is_resident])
    }

    #[test]
    fn a_range_has_what_all_its_mappings_have() {
        let list = Mappings::parse(
            "1000-2000 rw-p 00000000 00:00 0\n\
             2000-3000 rw-s 00000000 00:05 7    /dev/null\n\
             3000-4000 rw-p 00000000 08:01 8    /models/my weights.bin\n\
             4000-5000 r--p 00000000 00:00 0    [anon:x]\n\
             6000-7000 ---p 00000000 00:00 0\n",
        );
        let flags = |range| flags(list.protection(range));
        assert_eq!(flags(0x1800..0x3000), Some([true; 3]));
        assert_eq!(flags(0x2fff..0x3001), Some([true, true, false]));
        assert_eq!(flags(0x4000..0x5000), Some([true, false, true]));
        assert_eq!(flags(0x6000..0x6001), Some([false, false, true]));
        assert_eq!([0..0x1001, 0x4000..0x6001, 0x6000..0x7001].map(flags), [None; 3]);
    }

    #[test]
    fn files_in_memory_and_huge_pages_can_fault() {
        for name in [
            "/dev/shm/torch_1_2 (deleted)",
            "/dev/hugepages/pool",
            "/memfd:pool (deleted)",
            "/SYSV00000000 (deleted)",
            "/anon_hugepage (deleted)",
        ] {
            let list = Mappings::parse(&format!("1000-2000 rw-s 00000000 00:01 7    {name}"));
            assert_eq!(flags(list.protection(0x1000..0x2000)), Some([true, true, false]), "{name}");
        }
    }

    #[test]
    fn the_list_says_what_the_kernel_says_when_asked() {
        let (len, file) = (1 << 20, files::anonymous(1 << 20).unwrap());
        for (pages, is_resident) in
            [(Pages::anonymous(len), true), (Pages::shared(&file, len), false)]
        {
            let pages = pages.unwrap();
            let range = pages.address()..pages.address() + len;
            let expected = Protection { is_resident, ..Protection::PLAIN };
            assert_eq!(listed(range.clone()), Some(expected));
            assert!(queried(range).is_none_or(|found| found == expected));
        }
    }
}
