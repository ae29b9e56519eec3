//! Gives a loaded library a second name, for code that opens it by a name that it lacks.
//!
//! The loader matches names against each loaded object's SONAME, and looks symbols up in what that
//! object needs. So an empty library with the wanted SONAME, which needs the real one, will do.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use rustix::fs::{MemfdFlags, memfd_create};

const MACHINE: u16 = if cfg!(target_arch = "aarch64") { libc::EM_AARCH64 } else { libc::EM_X86_64 };
const HEADER_BYTES: u64 = 64;
const SEGMENT_BYTES: u64 = 56;
const SYMBOL_BYTES: u64 = 24;
const DT_NEEDED: u64 = 1;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_STRSZ: u64 = 10;
const DT_SYMENT: u64 = 11;
const DT_SONAME: u64 = 14;

/// Makes `dlopen` of `name` find the library that was loaded under the path `library`.
pub fn add_name(library: &Path, name: &str) -> io::Result<()> {
    let mut file = File::from(memfd_create("forwarder", MemfdFlags::CLOEXEC)?);
    file.write_all(&forwarder(name, library.as_os_str().as_bytes()))?;
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    // SAFETY: the forwarder has no code, and the library that it needs is loaded already.
    unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL | libc::RTLD_NODELETE) }
        .map_err(io::Error::other)?;
    // The descriptor is leaked: the loader remembers its path, which must never lead to another
    // file.
    let _ = file.into_raw_fd();
    Ok(())
}

fn forwarder(name: &str, needed: &[u8]) -> Vec<u8> {
    let strings = [b"\0", name.as_bytes(), b"\0", needed, b"\0"].concat();
    let (dynamic_at, dynamic_bytes) = (HEADER_BYTES + 3 * SEGMENT_BYTES, 7 * 16);
    let symbols_at = dynamic_at + dynamic_bytes;
    let strings_at = symbols_at + SYMBOL_BYTES;
    let segment = |kind: u32, at: u64, len: u64, alignment: u64| {
        let flags = u64::from(libc::PF_R | libc::PF_W);
        [u64::from(kind) | flags << 32, at, at, at, len, len, alignment]
    };
    let header = [
        u64::from_le_bytes(*b"\x7fELF\x02\x01\x01\0"),
        0,
        u64::from(libc::ET_DYN) | u64::from(MACHINE) << 16 | u64::from(libc::EV_CURRENT) << 32,
        0,
        HEADER_BYTES,
        0,
        HEADER_BYTES << 32 | SEGMENT_BYTES << 48,
        3,
    ];
    let segments = [
        segment(libc::PT_LOAD, 0, strings_at + strings.len() as u64, 1 << 16),
        segment(libc::PT_DYNAMIC, dynamic_at, dynamic_bytes, 8),
        segment(libc::PT_GNU_STACK, 0, 0, 8),
    ];
    let dynamic = [
        [DT_SONAME, 1],
        [DT_NEEDED, name.len() as u64 + 2],
        [DT_STRTAB, strings_at],
        [DT_STRSZ, strings.len() as u64],
        [DT_SYMTAB, symbols_at],
        [DT_SYMENT, SYMBOL_BYTES],
        [0, 0],
    ];
    let words = [&header[..], segments.as_flattened(), dynamic.as_flattened(), &[0; 3]].concat();
    words.into_iter().flat_map(u64::to_le_bytes).chain(strings).collect()
}

#[test]
fn a_library_is_found_under_its_new_name() {
    // SAFETY: the maths library may be loaded at any time, and the symbols are only compared.
    unsafe {
        let real = Library::new("libm.so.6").unwrap();
        assert!(Library::new("libarithmetic.so").is_err());
        add_name(Path::new("libm.so.6"), "libarithmetic.so").unwrap();
        let cosine = |library: &Library| *library.get::<*const ()>(b"cos").unwrap();
        assert_eq!(cosine(&Library::new("libarithmetic.so").unwrap()), cosine(&real));
    }
}
