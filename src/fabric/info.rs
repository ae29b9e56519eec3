//! Discovery: one `fi_info` for each domain that a provider offers.

use std::ffi::CString;
use std::net::SocketAddr;
use std::ptr::{self, NonNull};

use rustix::net::SocketAddrAny;
use slingrail_topology::PciAddress;

use super::handle::{FabricError, Result, check, text};
use super::profile::Profile;
use crate::sys::environment::set_default;
use crate::sys::libfabric::*;
use crate::sys::logging;
use crate::sys::signals::keeping_signal_handlers;

/// Send-after-send ordering. bindgen does not evaluate this macro.
const FI_ORDER_SAS: u64 = 1 << 8;

/// One `fi_info`, owned. libfabric fills in all of its attribute records.
pub(crate) struct Info {
    raw: NonNull<fi_info>,
    pub(super) library: &'static Libfabric,
}

// SAFETY: the `fi_info` is plain memory that we own, and changes only through `&mut self`.
unsafe impl Send for Info {}
// SAFETY: as above.
unsafe impl Sync for Info {}

impl Info {
    /// One `fi_info` for each usable domain of `provider`, in order of name.
    pub fn domains(library: &'static Libfabric, provider: &str, profile: &Profile) -> Vec<Self> {
        let query = |gpu| {
            let found = Self::query(library, provider, profile, gpu);
            found.inspect_err(|error| logging::warn!("{provider}: {error}")).unwrap_or_default()
        };
        let mut found = if profile.connected { Vec::new() } else { query(true) };
        if found.is_empty() {
            found = query(false);
        }
        if profile.required_variable.is_some_and(|name| !found.is_empty() && set_default(name, "1"))
        {
            return Self::domains(library, provider, profile);
        }
        // Link-local IPv6 addresses mean nothing to a peer, and rxd only emulates RDMA.
        let has_ipv4 =
            !profile.connected && found.iter().any(|info| !info.is_ipv6() && !info.is_loopback());
        found.retain(|info| {
            !(info.is_ipv6() && (has_ipv4 || info.network().starts_with("fe80")))
                && !info.provider().ends_with("ofi_rxd")
        });
        found.sort_by_key(|info| (info.domain(), info.is_ipv6()));
        found.dedup_by_key(|info| info.domain());
        found
    }

    /// The results of `fi_getinfo` for our hints, with `FI_HMEM` if `gpu`.
    pub fn query(
        library: &'static Libfabric,
        provider: &str,
        profile: &Profile,
        gpu: bool,
    ) -> Result<Vec<Self>> {
        let hints = Self::hints(library, provider, profile, gpu)?;
        let mut list = ptr::null_mut();
        // The first call starts every provider, and some install signal handlers.
        // SAFETY: the hints are whole, and `list` receives a list that is ours.
        let status = keeping_signal_handlers(|| unsafe {
            (library.getinfo)(
                library.api_version(),
                ptr::null(),
                ptr::null(),
                0,
                hints.raw(),
                &mut list,
            )
        });
        if status == -libc::ENODATA {
            return Ok(Vec::new());
        }
        check("fi_getinfo", status as isize)?;
        let mut found = Vec::new();
        while let Some(mut raw) = NonNull::new(list) {
            // SAFETY: the list is ours, and an entry that is cut from it can be freed alone.
            list = std::mem::take(unsafe { &mut raw.as_mut().next });
            found.push(Self { raw, library });
        }
        Ok(found)
    }

    fn hints(
        library: &'static Libfabric,
        provider: &str,
        profile: &Profile,
        gpu: bool,
    ) -> Result<Self> {
        let provider = CString::new(provider)
            .map_err(|_| FabricError { call: "fi_getinfo", code: libc::EINVAL })?;
        let hints = Self::copy(library, ptr::null())?;
        let mut mr_mode = FI_MR_LOCAL | FI_MR_ALLOCATED | FI_MR_ENDPOINT | FI_MR_HMEM;
        if profile.provider_keys {
            mr_mode |= FI_MR_PROV_KEY | FI_MR_VIRT_ADDR;
        }
        // SAFETY: a fresh `fi_info` has all its records, and `fi_freeinfo` frees the copied name.
        unsafe {
            let raw = &mut *hints.raw();
            raw.caps = u64::from(FI_MSG | FI_RMA) | if gpu { FI_HMEM } else { 0 };
            raw.mode = FI_CONTEXT | FI_CONTEXT2;
            (*raw.fabric_attr).prov_name = libc::strdup(provider.as_ptr());
            (*raw.ep_attr).type_ = if profile.connected { FI_EP_MSG } else { FI_EP_RDM };
            (*raw.domain_attr).mr_mode = mr_mode as i32;
            (*raw.domain_attr).threading = FI_THREAD_SAFE;
            (*raw.domain_attr).data_progress = FI_PROGRESS_MANUAL;
            if let Some(rnr) = &profile.rnr {
                raw.caps |= u64::from(FI_TAGGED);
                (*raw.ep_attr).protocol = rnr.protocol;
            } else {
                (*raw.tx_attr).msg_order = FI_ORDER_SAS;
                (*raw.rx_attr).msg_order = FI_ORDER_SAS;
            }
            if profile.hint_delivery {
                (*raw.tx_attr).op_flags = FI_DELIVERY_COMPLETE.into();
            }
            if profile.connected {
                (*raw.ep_attr).rx_ctx_cnt = usize::MAX; // FI_SHARED_CONTEXT
            }
        }
        Ok(hints)
    }

    fn copy(library: &'static Libfabric, original: *const fi_info) -> Result<Self> {
        // SAFETY: `original` is null, which asks for a blank one, or one that we own.
        let raw = NonNull::new(unsafe { (library.dupinfo)(original) });
        Ok(Self {
            raw: raw.ok_or(FabricError { call: "fi_dupinfo", code: libc::ENOMEM })?,
            library,
        })
    }

    /// # Safety
    ///
    /// `raw` came from libfabric, and nobody else frees it.
    pub(super) unsafe fn adopt(library: &'static Libfabric, raw: *mut fi_info) -> Option<Self> {
        Some(Self { raw: NonNull::new(raw)?, library })
    }

    pub(super) fn raw(&self) -> *mut fi_info {
        self.raw.as_ptr()
    }

    fn get(&self) -> &fi_info {
        // SAFETY: we own the `fi_info`.
        unsafe { self.raw.as_ref() }
    }

    pub(super) fn domain_attr(&self) -> &fi_domain_attr {
        // SAFETY: the record is always there, and lives as long as we do.
        unsafe { &*self.get().domain_attr }
    }

    fn tx_attr(&self) -> &fi_tx_attr {
        // SAFETY: as for `domain_attr`.
        unsafe { &*self.get().tx_attr }
    }

    fn link(&self) -> Option<&fi_link_attr> {
        // SAFETY: each pointer is null or to a record that lives as long as we do.
        unsafe { self.get().nic.as_ref()?.link_attr.as_ref() }
    }

    pub fn provider(&self) -> String {
        // SAFETY: the record is always there, and its names are C strings or null.
        unsafe { text((*self.get().fabric_attr).prov_name) }
    }

    /// The fabric's name, which for IP providers is the subnet.
    pub fn network(&self) -> String {
        // SAFETY: as for `provider`.
        unsafe { text((*self.get().fabric_attr).name) }
    }

    pub fn domain(&self) -> String {
        // SAFETY: the name is a C string or null.
        unsafe { text(self.domain_attr().name) }
    }

    pub fn pci_address(&self) -> Option<PciAddress> {
        // SAFETY: each pointer is null or to a record of ours, and `pci` is the union's one member.
        let (kind, pci) = unsafe {
            let bus = self.get().nic.as_ref()?.bus_attr.as_ref()?;
            (bus.bus_type, bus.attr.pci)
        };
        (kind == FI_BUS_PCI).then(|| {
            PciAddress::new(pci.domain_id.into(), pci.bus_id, pci.device_id, pci.function_id)
        })
    }

    pub fn link_is_down(&self) -> bool {
        self.link().is_some_and(|link| link.state == FI_LINK_DOWN)
    }

    pub fn bits_per_second(&self) -> Option<u64> {
        self.link().map(|link| link.speed as u64).filter(|&speed| speed > 0)
    }

    pub fn is_loopback(&self) -> bool {
        self.domain() == "lo"
    }

    pub fn needs_local_registration(&self) -> bool {
        self.has_mr_mode(FI_MR_LOCAL)
    }

    fn is_ipv6(&self) -> bool {
        self.get().addr_format == FI_SOCKADDR_IN6
    }

    pub fn takes_gpu_memory(&self) -> bool {
        self.get().caps & FI_HMEM != 0
    }

    pub(super) fn has_mr_mode(&self, bit: u32) -> bool {
        self.domain_attr().mr_mode as u32 & bit != 0
    }

    pub fn queue_depth(&self) -> usize {
        self.tx_attr().size
    }

    /// The most pieces in one RMA operation.
    pub fn max_pieces(&self) -> usize {
        self.tx_attr().iov_limit.min(self.tx_attr().rma_iov_limit).clamp(1, super::MAX_IOV)
    }

    pub fn max_bytes(&self) -> usize {
        // SAFETY: as for `domain_attr`.
        unsafe { (*self.get().ep_attr).max_msg_size }
    }

    pub fn try_clone(&self) -> Result<Self> {
        Self::copy(self.library, self.raw())
    }

    /// A copy whose endpoint will have the address `source`.
    pub fn with_source(&self, source: &[u8]) -> Result<Self> {
        let copy = self.try_clone()?;
        // SAFETY: the copy is ours alone, and its address came from `malloc` or is null.
        unsafe {
            let raw = &mut *copy.raw();
            raw.src_addrlen = replace(ptr::from_mut(&mut raw.src_addr).cast(), source);
        }
        Ok(copy)
    }

    /// A copy whose endpoint will bind to an IPv4 or IPv6 address.
    pub(super) fn with_socket(&self, source: SocketAddr) -> Result<Self> {
        let name = SocketAddrAny::from(source);
        // SAFETY: the name has that many bytes.
        let bytes =
            unsafe { std::slice::from_raw_parts(name.as_ptr().cast(), name.addr_len() as _) };
        let copy = self.with_source(bytes)?;
        let format = if source.is_ipv4() { FI_SOCKADDR_IN } else { FI_SOCKADDR_IN6 };
        // SAFETY: the copy is ours alone.
        unsafe { (*copy.raw()).addr_format = format };
        Ok(copy)
    }

    /// The source address of a connection request.
    pub(super) fn peer_address(&self) -> Option<SocketAddr> {
        let name = NonNull::new(self.get().dest_addr)?.as_ptr().cast();
        // SAFETY: the name has that many bytes, and lives as long as we do.
        socket_address(unsafe { std::slice::from_raw_parts(name, self.get().dest_addrlen) })
    }

    /// A copy whose endpoint receives no messages.
    pub(super) fn for_sending(&self) -> Result<Self> {
        let copy = self.try_clone()?;
        // SAFETY: the copy is ours alone, and the record is always there.
        unsafe {
            (*copy.get().rx_attr).caps &= !u64::from(FI_MSG | FI_TAGGED | FI_RECV | FI_MULTI_RECV)
        };
        Ok(copy)
    }

    pub fn set_traffic_class(&mut self, class: u32) {
        // SAFETY: the records are ours alone, and always there.
        unsafe {
            ((*self.get().domain_attr).tclass, (*self.get().tx_attr).tclass) = (class, class)
        };
    }

    /// The provider's NICs that the kernel lists but `domains` does not.
    pub fn unlisted_nics(domains: &[Self], profile: &Profile) -> Vec<String> {
        let mut nics = (profile.installed_nics)();
        nics.retain(|nic| domains.iter().all(|info| info.domain() != *nic));
        nics
    }

    pub fn release(&self) -> u32 {
        self.library.release
    }

    pub(super) fn set_auth_key(&mut self, key: &[u8]) {
        // SAFETY: the records are ours alone, and their keys came from `malloc` or are null.
        unsafe {
            let (domain, endpoint) = (&mut *self.get().domain_attr, &mut *self.get().ep_attr);
            domain.auth_key_size = replace(&mut domain.auth_key, key);
            endpoint.auth_key_size = replace(&mut endpoint.auth_key, key);
        }
    }
}

pub(super) fn socket_address(name: &[u8]) -> Option<SocketAddr> {
    let sizes = size_of::<libc::sockaddr_in>()..=size_of::<libc::sockaddr_storage>();
    // SAFETY: that many bytes are copied, which have room for a family.
    let read = || unsafe { SocketAddrAny::read(name.as_ptr().cast(), name.len() as _) };
    sizes.contains(&name.len()).then(read)?.try_into().ok()
}

/// Puts a copy of `bytes`, which `fi_freeinfo` can free, in `field`. Gives the length stored.
///
/// # Safety
///
/// `field` is valid, and holds null or a block from `malloc`.
unsafe fn replace(field: *mut *mut u8, bytes: &[u8]) -> usize {
    // SAFETY: the caller's promise; the new block has room for the bytes.
    unsafe {
        libc::free((*field).cast());
        *field = libc::calloc(bytes.len() + 1, 1).cast();
        if (*field).is_null() {
            return 0;
        }
        ptr::copy_nonoverlapping(bytes.as_ptr(), *field, bytes.len());
    }
    bytes.len()
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: we own the `fi_info`, which is not linked into a list.
        unsafe { (self.library.freeinfo)(self.raw()) }
    }
}
