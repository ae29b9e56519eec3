//! Host memory with pages that cannot be had. `tests/nixl/test_registration.py` fills a `/dev/shm`.

use std::fs::File;
use std::io::{self, Write as _};
use std::os::fd::{AsRawFd, FromRawFd};

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_HUGETLB, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED};
use slingrail::Operation::{Read, Write};
use slingrail::{Engine, Error, Path};

use crate::rig::Kind::{self, Host};
use crate::rig::{self, Area, Buffer, KIB, MIB, Pair, Way, assert_same, engine, scattered};

rig::tests![
    a_file_that_is_cut_short_after_its_registration,
    a_private_mapping_past_its_files_end,
    anonymous_shared_memory_that_was_mapped_beyond_its_size,
    huge_pages_that_are_not_there,
    a_sandbox_that_forbids_cross_process_copies,
    sound_shared_memory_keeps_its_path,
];

/// The size of a huge page, and of both the good and the bad part of a buffer.
const PART: usize = 2 * MIB;
const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;

/// Ordinary memory, whose pages a test replaces from an offset on.
struct Victim {
    buffer: Buffer,
    /// Where the good part begins. It is aligned for huge pages, and the bad part follows it.
    start: usize,
}

impl Victim {
    fn new(engine: &Engine) -> Self {
        let buffer = Buffer::new(Host, 3 * PART);
        // What the engine has found at these addresses must not count for the next mapping there.
        drop(buffer.register(engine));
        Self { start: buffer.address().wrapping_neg() % PART, buffer }
    }

    fn address(&self, offset: usize) -> *mut libc::c_void {
        (self.buffer.address() + self.start + offset) as _
    }

    fn map(&self, offset: usize, flags: i32, file: Option<&File>) -> bool {
        let (at, file) = (self.address(offset), file.map_or(-1, File::as_raw_fd));
        // SAFETY: the range lies in the buffer, which unmaps it, and no reference points into it.
        at == unsafe { libc::mmap(at, 2 * PART - offset, READ_WRITE, flags | MAP_FIXED, file, 0) }
    }

    fn has_bad_pages(&self) -> bool {
        let (_reader, writer) = io::pipe().unwrap();
        // SAFETY: the kernel checks the address.
        unsafe { libc::write(writer.as_raw_fd(), self.address(PART), 1) < 0 }
    }

    fn register(&self, engine: &Engine) -> Area {
        Area::within(engine, self.buffer.clone(), self.start, 2 * PART)
    }

    /// Fails each way into the bad part, as the target and as the initiator, and then uses the good part.
    fn check(&self, (owner, other): &(Engine, Engine), bad: &Area, kind: Kind) {
        assert!(self.has_bad_pages());
        let sound = Area::new(other, kind, 2 * PART);
        let (inward, outward) = (Way::new(other, owner, bad), Way::new(owner, other, &sound));
        let bad_from = |count, len| {
            let pieces = scattered(count, len).into_iter();
            pieces.map(|(local, remote, len)| (PART + local, PART + remote, len)).collect()
        };
        let across = (PART - 300 * KIB, PART - 300 * KIB, 301 * KIB);
        let shapes = [bad_from(1, 1), vec![across], bad_from(8, 32 * KIB), bad_from(700, 200)];
        let mut transfers = Vec::new();
        for (way, local) in [(&inward, &sound), (&outward, bad)] {
            for (pieces, operation) in shapes.iter().flat_map(|it| [(it, Read), (it, Write)]) {
                let transfer = way.prepare(operation, local, pieces);
                transfer.post(Some(b"never")).unwrap();
                transfers.push((transfer, operation, pieces.len()));
            }
        }
        for (transfer, operation, pieces) in transfers {
            let result = transfer.wait();
            let is_named = matches!(result, Err(Error::Refused { .. } | Error::InvalidArgument(_)));
            assert!(is_named, "{operation:?} of {pieces} pieces: {result:?}");
        }
        assert!(owner.notifications().is_empty() && other.notifications().is_empty());

        let (good, bytes) = ([(0, 0, PART)], sound.fill());
        inward.run(Write, &sound, &good).unwrap();
        assert_same(&self.buffer.read(self.start, PART), &bytes[..PART]);
        sound.fill();
        outward.run(Write, bad, &good).unwrap();
        assert_same(&sound.bytes()[..PART], &bytes[..PART]);
    }
}

fn engines() -> (Engine, Engine) {
    (engine("owner", &[]), engine("other", &[]))
}

fn memfd(len: usize) -> File {
    // SAFETY: the name is a C string, and the descriptor is new.
    let file =
        unsafe { File::from_raw_fd(libc::memfd_create(c"pool".as_ptr(), libc::MFD_CLOEXEC)) };
    file.set_len(len as u64).unwrap();
    file
}

/// `kind` is that of the memory at the other end.
pub fn check_cut_short(file: &File, kind: Kind) {
    let engines = engines();
    let victim = Victim::new(&engines.0);
    file.set_len(2 * PART as u64).unwrap();
    assert!(victim.map(0, MAP_SHARED, Some(file)));
    let (here, there) = (Area::new(&engines.1, kind, 2 * PART), victim.register(&engines.0));
    let pair = Pair::of(&engines.1, &engines.0, here, there);
    pair.check_both_ways(&scattered(700, 200));
    pair.check_both_ways(&pair.whole());
    file.set_len(PART as u64).unwrap();
    victim.check(&engines, &pair.there, kind);
}

fn a_file_that_is_cut_short_after_its_registration() {
    check_cut_short(&memfd(0), Host);
}

fn a_private_mapping_past_its_files_end() {
    let (engines, mut file) = (engines(), tempfile::tempfile_in("/dev/shm").unwrap());
    let victim = Victim::new(&engines.0);
    file.write_all(&vec![1; PART - 100]).unwrap();
    assert!(victim.map(0, MAP_PRIVATE, Some(&file)));
    victim.check(&engines, &victim.register(&engines.0), Host);
}

/// As Python's `mmap.resize` leaves it.
fn anonymous_shared_memory_that_was_mapped_beyond_its_size() {
    let engines = engines();
    let victim = Victim::new(&engines.0);
    // SAFETY: the new mapping moves into the buffer, into which no reference points.
    unsafe {
        let small = libc::mmap(0 as _, PART, READ_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        let (flags, to) = (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED, victim.address(0));
        assert_eq!(libc::mremap(small, PART, 2 * PART, flags, to), to);
    }
    victim.check(&engines, &victim.register(&engines.0), Host);
}

fn huge_pages_that_are_not_there() {
    let engines = engines();
    let victim = Victim::new(&engines.0);
    let huge = MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB | libc::MAP_HUGE_2MB | MAP_NORESERVE;
    // Where the machine has huge pages to give, or has no such kind, an empty file stands in.
    if !(victim.map(PART, huge, None) && victim.has_bad_pages()) {
        assert!(victim.map(PART, MAP_SHARED, Some(&memfd(0))));
    }
    victim.check(&engines, &victim.register(&engines.0), Host);
}

/// Makes `process_vm_readv` and `process_vm_writev` fail, in this thread and those that it starts.
fn forbid_cross_process_copies() {
    let step = |code: u32, jt, k| libc::sock_filter { code: code as u16, jt, jf: 0, k };
    let is_equal = libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K;
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(is_equal, 2, libc::SYS_process_vm_readv as u32),
        step(is_equal, 1, libc::SYS_process_vm_writev as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the kernel only reads the filter.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter), 0);
    }
}

fn a_sandbox_that_forbids_cross_process_copies() {
    // The simulated NIC itself is made of those calls.
    if std::env::var_os("SIM_CXI_RUN").is_none() {
        forbid_cross_process_copies();
    }
    check_cut_short(&tempfile::tempfile_in("/dev/shm").unwrap(), Host);
}

fn sound_shared_memory_keeps_its_path() {
    let (owner, other) = engines();
    // A file is direct wherever the kernel or a NIC that pins it does the copy.
    let is_wary =
        |provider: &str| ["host", "shm", "cxi", "verbs"].iter().any(|it| provider.starts_with(it));
    let takes_files = owner.rails().iter().all(|rail| is_wary(&rail.provider));
    for (file, is_direct) in [(None, true), (Some(&memfd(2 * PART)), takes_files)] {
        let (victim, warnings) = (Victim::new(&owner), rig::warnings(""));
        assert!(victim.map(0, MAP_SHARED | file.map_or(MAP_ANONYMOUS, |_| 0), file));
        let here = Area::new(&other, Host, 2 * PART);
        let pair = Pair::of(&other, &owner, here, victim.register(&owner));
        pair.check_both_ways(&pair.whole());
        assert_eq!(pair.there.region.path() == Path::Direct, is_direct);
        assert_eq!(pair.way.peer.counters().staged_bytes == 0, is_direct);
        assert_eq!(rig::warnings("") - warnings, usize::from(!is_direct));
    }
}
