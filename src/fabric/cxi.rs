//! What Slingshot's provider needs beyond the portable interface.

use std::ffi::{c_int, c_void};
use std::ptr;

use super::domain::Domain;
use super::handle::{Result, check};
use super::info::Info;
use super::profile::{ErrorCode, Rnr};
use crate::device::Runtime;
use crate::sys::libfabric::fid;

/// Looks up an environment variable.
pub(crate) type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

pub(crate) fn environment(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

pub(crate) const NO_SERVICE_HINT: &str = "the launcher gave this process no Slingshot service; start it with \
    `srun --network=single_node_vni,job_vni`, or ask the site for one";

pub(crate) const OTHER_VNI_HINT: &str = "steps of one job meet on the job's VNI: start both with \
    `srun --network=job_vni`, or set `vni` to one that both services allow";

pub(super) const SYSFS: &str = "/sys/class/cxi";

/// This machine's Cassini NICs. libfabric lists only those that it can use.
pub(crate) fn installed_nics() -> Vec<String> {
    let entries = std::fs::read_dir(SYSFS).into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}

const PT_DISABLED: i32 = 3;
const DROPPED: i32 = 4;
const NO_SPACE: i32 = 16;
const ENTRY_NOT_FOUND: i32 = 18;

/// `FI_PROTO_CXI_RNR`, and `FI_OPT_CXI_SET_RNR_MAX_RETRY_TIME`.
pub(super) const RNR: Rnr = Rnr {
    protocol: 29,
    not_ready: &[PT_DISABLED, DROPPED, NO_SPACE, ENTRY_NOT_FOUND],
    retry_time: -(0xccc << 16) + 9,
};

const fn refusal(code: i32, meaning: &'static str) -> ErrorCode {
    ErrorCode { code, is_refusal: true, meaning }
}

const fn loss(code: i32, meaning: &'static str) -> ErrorCode {
    ErrorCode { code, is_refusal: false, meaning }
}

/// The NIC's return codes, which some releases print as if each were an `errno`. libfabric maps
/// nearly all to `FI_EIO`. An unlisted code counts as a network loss.
pub(super) const RETURN_CODES: &[ErrorCode] = &[
    loss(2, "UNDELIVERABLE, the peer's NIC cannot be reached"),
    loss(PT_DISABLED, "PT_DISABLED, the peer takes no more messages"),
    refusal(5, "PERM_VIOLATION, the key does not allow that"),
    refusal(6, "OP_VIOLATION, the key does not allow that operation"),
    refusal(8, "NO_MATCH, the peer has no buffer for it"),
    refusal(ENTRY_NOT_FOUND, "ENTRY_NOT_FOUND, the peer has no such key"),
    refusal(25, "VNI_NOT_FOUND, nobody on that NIC uses this VNI"),
    refusal(26, "PTLTE_NOT_FOUND, the peer's endpoint is closed"),
    loss(29, "MST_CANCELLED, the peer gave up on it"),
    refusal(33, "INVALID_AC, the memory is not mapped for the NIC"),
    refusal(34, "PAGE_PERM_ERROR, the pages do not allow that"),
    refusal(35, "ATS_ERROR, the NIC cannot translate the address"),
    refusal(36, "NO_TRANSLATION, the memory is not mapped for the NIC"),
    refusal(37, "PAGE_REQ_ERROR, the NIC cannot have the page"),
    refusal(52, "ADDR_OUT_OF_RANGE, the key does not cover that"),
    loss(54, "CANCELED, the connection timed out or the peer's NIC stayed busy"),
];

/// The right to use one NIC on one virtual network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Credentials {
    pub service: u32,
    pub vni: u16,
}

/// The service that every NIC starts with, unless the site disables it.
const DEFAULT_SERVICE: u32 = 1;

#[repr(C)]
struct NicAttributes {
    version: u32,
    address: u32,
    service: u32,
    vni: u32,
}

fn nic_attributes(info: &Info) -> Option<&NicAttributes> {
    // SAFETY: each pointer is null or to a record of `info`, and every version of the provider's
    // attributes begins like `NicAttributes`.
    let nic = unsafe { (*info.raw()).nic.as_ref()?.prov_attr.cast::<NicAttributes>().as_ref()? };
    (nic.version > 0).then_some(nic)
}

/// The NIC's address on the fabric.
pub(crate) fn nic_address(info: &Info) -> Option<u32> {
    nic_attributes(info).map(|nic| nic.address)
}

impl Credentials {
    /// The credentials that the provider would choose, from the services that admit this user.
    pub fn default_of(info: &Info) -> Option<Self> {
        let nic = nic_attributes(info).filter(|nic| nic.service > 0)?;
        Some(Self { service: nic.service, vni: nic.vni as u16 })
    }

    /// The launcher's credentials for `nic`, or else `default`. `None` if the NIC has no service.
    pub fn find_or(
        nic: &str,
        vni: Option<u16>,
        default: Option<Self>,
        variables: Variables,
    ) -> std::result::Result<Option<Self>, String> {
        let list = |name| -> Vec<String> {
            let value = variables(name).unwrap_or_default();
            value
                .split(',')
                .map(str::trim)
                .filter(|item| !item.is_empty())
                .map(Into::into)
                .collect()
        };
        let (vnis, services) = (list("SLINGSHOT_VNIS"), list("SLINGSHOT_SVC_IDS"));
        if vnis.is_empty() || services.is_empty() {
            let service = default.map_or(DEFAULT_SERVICE, |default| default.service);
            return Ok(vni.map(|vni| Self { service, vni }).or(default));
        }
        // The first VNI is the step's own. The second, if any, spans the job's steps.
        let widest = vnis.get(1).unwrap_or(&vnis[0]);
        let vni = vni
            .or(widest.parse().ok())
            .ok_or_else(|| format!("SLINGSHOT_VNIS holds {widest:?}, which is no VNI"))?;
        let position = list("SLINGSHOT_DEVICES").iter().position(|device| device == nic);
        let service = position.and_then(|position| services.get(position)).ok_or_else(|| {
            format!("SLINGSHOT_DEVICES and SLINGSHOT_SVC_IDS do not cover it: {NO_SERVICE_HINT}")
        })?;
        let service = service
            .parse()
            .map_err(|_| format!("SLINGSHOT_SVC_IDS holds {service:?}, which is no service id"))?;
        Ok(Some(Self { service, vni }))
    }

    pub fn apply(self, info: &mut Info) {
        let mut key = [0; 8];
        key[..4].copy_from_slice(&self.service.to_ne_bytes());
        key[4..6].copy_from_slice(&self.vni.to_ne_bytes());
        info.set_auth_key(&key);
    }
}

/// Makes RMA use our MR descriptors, which saves an MR cache lookup per operation. Call this before
/// opening the domain's first endpoint.
pub(crate) fn trust_descriptors(domain: &Domain) -> Result<()> {
    #[repr(C)]
    struct Operations {
        _others: [*const c_void; 2],
        enable_hybrid_mr_desc: Option<unsafe extern "C" fn(*mut fid, bool) -> c_int>,
    }
    let (fid, mut table) = (domain.handle.fid(), ptr::null_mut::<Operations>());
    // SAFETY: under this name the provider gives a static table that begins as `Operations` does.
    unsafe {
        let out = ptr::from_mut(&mut table).cast();
        check(
            "fi_open_ops",
            call!((*fid).ops, ops_open(fid, c"dom_ops_v3".as_ptr(), 0, out, ptr::null_mut())),
        )?;
        check("enable_hybrid_mr_desc", call!(table, enable_hybrid_mr_desc(fid, true))).map(drop)
    }
}

pub(crate) fn is_off(variables: Variables, name: &str) -> bool {
    variables(name).is_some_and(|value| {
        ["0", "false", "no", "off"].contains(&value.trim().to_lowercase().as_str())
    })
}

/// The variable that turns the registration cache off for this runtime's memory, if one does.
pub(super) fn cache_disabled_by(runtime: Runtime, variables: Variables) -> Option<&'static str> {
    let monitor = match runtime {
        Runtime::Hip => "FI_MR_ROCR_CACHE_MONITOR_ENABLED",
        Runtime::Cuda => "FI_MR_CUDA_CACHE_MONITOR_ENABLED",
    };
    ["FI_MR_CACHE_MAX_COUNT", monitor].into_iter().find(|name| is_off(variables, name))
}

/// With its MR cache off and dma-buf on, cxi moves the wrong bytes for a GPU range that starts
/// inside its allocation. In that case, gives the variables that control the cache and dma-buf.
pub(crate) fn harmful_settings(
    runtime: Runtime,
    variables: Variables,
) -> Option<(&'static str, &'static str)> {
    let dmabuf = match runtime {
        Runtime::Hip => "FI_HMEM_ROCR_USE_DMABUF",
        Runtime::Cuda => "FI_HMEM_CUDA_USE_DMABUF",
    };
    cache_disabled_by(runtime, variables)
        .filter(|_| !is_off(variables, dmabuf))
        .map(|cache| (cache, dmabuf))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn given(pairs: &[(&str, &str)]) -> impl Fn(&str) -> Option<String> {
        |name| pairs.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string())
    }

    const STEP: &[(&str, &str)] = &[
        ("SLINGSHOT_VNIS", "1034,2001"),
        ("SLINGSHOT_DEVICES", "cxi1,cxi0"),
        ("SLINGSHOT_SVC_IDS", "7,9"),
    ];

    #[test]
    fn the_job_wide_vni_is_preferred_and_the_setting_overrides_it() {
        let find = |vni| Credentials::find_or("cxi0", vni, None, &given(STEP)).unwrap();
        assert_eq!(find(None), Some(Credentials { service: 9, vni: 2001 }));
        assert_eq!(find(Some(1034)), Some(Credentials { service: 9, vni: 1034 }));
    }

    #[test]
    fn without_a_launcher_the_provider_chooses() {
        let find = |vni, default| Credentials::find_or("cxi0", vni, default, &given(&[])).unwrap();
        let site = Some(Credentials { service: 4, vni: 10 });
        assert_eq!(find(None, None), None);
        assert_eq!(find(None, site), site);
        assert_eq!(find(Some(11), site), Some(Credentials { service: 4, vni: 11 }));
    }

    #[test]
    fn a_nic_without_a_service_names_the_cure() {
        assert!(
            Credentials::find_or("cxi2", None, None, &given(STEP))
                .unwrap_err()
                .contains("srun --network")
        );
        let garbled = [("SLINGSHOT_VNIS", "x"), STEP[1], STEP[2]];
        assert!(
            Credentials::find_or("cxi0", None, None, &given(&garbled))
                .unwrap_err()
                .contains("SLINGSHOT_VNIS")
        );
    }

    #[test]
    fn a_disabled_cache_is_harmful_only_with_dmabuf() {
        let harm = |runtime, pairs: &[_]| {
            harmful_settings(runtime, &given(pairs)).map(|(setting, _)| setting)
        };
        let off = ("FI_MR_CACHE_MAX_COUNT", "0");
        let cured = [off, ("FI_HMEM_ROCR_USE_DMABUF", "0")];
        assert_eq!(harm(Runtime::Hip, &[off]), Some(off.0));
        assert_eq!(harm(Runtime::Hip, &cured), None);
        assert_eq!(harm(Runtime::Cuda, &cured), Some(off.0));
        assert_eq!(harm(Runtime::Hip, &[("FI_MR_CACHE_MAX_COUNT", "4096")]), None);
        // `FI_MR_CACHE_MONITOR` affects only host memory.
        assert_eq!(harm(Runtime::Hip, &[("FI_MR_CACHE_MONITOR", "disabled")]), None);
    }
}
