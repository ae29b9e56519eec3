//! Unfiltered discovery, as the `fi_info` program does it, formatted by libfabric.

use std::ffi::{CStr, CString, OsStr, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr;

use super::handle::{FabricError, Result, check, text};
use super::info::Info;
use crate::sys::libfabric::*;
use crate::sys::signals::keeping_signal_handlers;

const FI_PROV_ATTR_ONLY: u64 = 1 << 54;
/// `FI_MR_BASIC` and `FI_MR_SCALABLE`, which cannot be combined with the other modes.
const OLD_MR_MODES: c_int = 3;

const FI_TYPE_INFO: c_int = 0;
const FI_TYPE_EP_TYPE: c_int = 1;
const FI_TYPE_CAPS: c_int = 2;
const FI_TYPE_PROTOCOL: c_int = 12;

/// A filter for `fi_getinfo`. The default matches everything.
#[derive(Default, PartialEq)]
pub(crate) struct Hints<'a> {
    pub provider: Option<&'a str>,
    pub domain: Option<&'a str>,
    pub endpoint_type: u32,
    pub capabilities: u64,
}

/// One entry for each provider, whether or not it finds a device.
pub(crate) fn providers(library: &'static Libfabric) -> Result<Vec<Info>> {
    get(library, FI_PROV_ATTR_ONLY, None)
}

pub(crate) fn offers(library: &'static Libfabric, hints: &Hints) -> Result<Vec<Info>> {
    if *hints == Hints::default() {
        return get(library, 0, None);
    }
    let failure = |code| FabricError { call: "fi_getinfo", code };
    let name =
        |name: Option<&str>| name.map(CString::new).transpose().or(Err(failure(libc::EINVAL)));
    let (provider, domain) = (name(hints.provider)?, name(hints.domain)?);
    // SAFETY: a null original gives a blank `fi_info` with all its records, which is ours alone,
    // and `fi_freeinfo` frees the copied names.
    let blank = unsafe {
        let blank =
            Info::adopt(library, (library.dupinfo)(ptr::null())).ok_or(failure(libc::ENOMEM))?;
        let copy = |name: Option<CString>| {
            name.map_or(ptr::null_mut(), |name| libc::strdup(name.as_ptr()))
        };
        let raw = &mut *blank.raw();
        (raw.caps, raw.mode) = (hints.capabilities, !0);
        (*raw.ep_attr).type_ = hints.endpoint_type;
        (*raw.fabric_attr).prov_name = copy(provider);
        let attributes = &mut *raw.domain_attr;
        (attributes.name, attributes.mode, attributes.mr_mode) = (copy(domain), !0, !OLD_MR_MODES);
        blank
    };
    get(library, 0, Some(&blank))
}

fn get(library: &'static Libfabric, flags: u64, hints: Option<&Info>) -> Result<Vec<Info>> {
    let (hints, mut list) = (hints.map_or(ptr::null_mut(), Info::raw), ptr::null_mut());
    // SAFETY: the hints are whole or null, and `list` receives a list that is ours.
    let status = keeping_signal_handlers(|| unsafe {
        (library.getinfo)(library.release, ptr::null(), ptr::null(), flags, hints, &mut list)
    });
    if status == -libc::ENODATA {
        return Ok(Vec::new());
    }
    check("fi_getinfo", status as isize)?;
    let mut found = Vec::new();
    // SAFETY: the list is ours, and an entry that is cut from it can be freed alone.
    unsafe {
        while let Some(info) = Info::adopt(library, list) {
            list = std::mem::take(&mut (*info.raw()).next);
            found.push(info);
        }
    }
    Ok(found)
}

/// # Safety
///
/// `value` is what libfabric expects for `kind`.
unsafe fn to_text<T>(library: &Libfabric, value: *const T, kind: c_int) -> String {
    let Some(tostr_r) = library.tostr_r else { return String::new() };
    let mut buffer = vec![0; 16 << 10];
    // SAFETY: the caller's promise; the buffer's last byte stays a NUL.
    unsafe {
        tostr_r(buffer.as_mut_ptr(), buffer.len() - 1, value.cast(), kind);
        text(buffer.as_ptr())
    }
}

/// The capabilities that this release knows, by name.
pub(crate) fn capabilities(library: &Libfabric) -> Vec<(String, u64)> {
    // SAFETY: capabilities are a 64-bit word.
    let name = |bit: u64| unsafe { to_text(library, &bit, FI_TYPE_CAPS) };
    let named = (0..64).map(|shift| (name(1 << shift), 1 << shift));
    named.filter(|(name, _)| name.starts_with("FI_")).collect()
}

/// The endpoint types, by name.
pub(crate) fn endpoint_types() -> Vec<(String, u32)> {
    let types =
        [("UNSPEC", FI_EP_UNSPEC), ("MSG", FI_EP_MSG), ("DGRAM", FI_EP_DGRAM), ("RDM", FI_EP_RDM)];
    types.map(|(name, value)| (format!("FI_EP_{name}"), value)).into()
}

/// The file that the loader took libfabric from.
pub(crate) fn library_path(library: &Libfabric) -> Option<PathBuf> {
    // SAFETY: `dladdr` only looks the address up, and names a library that stays loaded.
    unsafe {
        let mut place: libc::Dl_info = std::mem::zeroed();
        let found = libc::dladdr(library.getinfo as *const _, &mut place) != 0;
        (found && !place.dli_fname.is_null())
            .then(|| OsStr::from_bytes(CStr::from_ptr(place.dli_fname).to_bytes()).into())
    }
}

impl Info {
    pub fn provider_version(&self) -> u32 {
        // SAFETY: the record is always there.
        unsafe { (*(*self.raw()).fabric_attr).prov_version }
    }

    pub fn endpoint_type_name(&self) -> String {
        // SAFETY: the record is always there, and the field is of this kind.
        unsafe { to_text(self.library, &(*(*self.raw()).ep_attr).type_, FI_TYPE_EP_TYPE) }
    }

    pub fn protocol_name(&self) -> String {
        // SAFETY: as for `endpoint_type_name`.
        unsafe { to_text(self.library, &(*(*self.raw()).ep_attr).protocol, FI_TYPE_PROTOCOL) }
    }

    /// Every attribute, as `fi_info -v` prints them.
    pub fn attributes(&self) -> String {
        // SAFETY: the value is an `fi_info`.
        unsafe { to_text(self.library, self.raw(), FI_TYPE_INFO) }
    }

    pub fn binds_regions(&self) -> bool {
        self.has_mr_mode(FI_MR_ENDPOINT)
    }
}
