//! What Slingshot's provider needs beyond the portable interface.

use std::ffi::{c_int, c_void};
use std::ptr;

use super::domain::Domain;
use super::handle::{Result, check};
use super::info::Info;
use crate::sys::libfabric::fid;

/// Looks up an environment variable.
pub(crate) type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

pub(crate) fn environment(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

pub(crate) const NO_SERVICE_CURE: &str = "the launcher gave this process no Slingshot service; start it with \
    `srun --network=single_node_vni,job_vni`, or ask the site for one";

pub(crate) const OTHER_VNI_CURE: &str = "steps of one job meet on the job's VNI: start both with \
    `srun --network=job_vni`, or set `vni` to one that both services allow";

/// The right to use one NIC on one virtual network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Credentials {
    pub service: u32,
    pub vni: u16,
}

/// The service that every NIC has from the start, where a site leaves it enabled.
const DEFAULT_SERVICE: u32 = 1;

impl Credentials {
    /// The launcher's credentials for `nic`. `None` leaves the choice to the provider.
    pub fn find(
        nic: &str,
        vni: Option<u16>,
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
        // The first VNI is the step's own. The second, if any, spans the job's steps.
        let vni = match (vni, vnis.get(1).or(vnis.first())) {
            (Some(vni), _) => vni,
            (None, Some(text)) => text
                .parse()
                .map_err(|_| format!("SLINGSHOT_VNIS holds {text:?}, which is no VNI"))?,
            (None, None) => return Ok(None),
        };
        if services.is_empty() {
            return Ok(Some(Self { service: DEFAULT_SERVICE, vni }));
        }
        let position = list("SLINGSHOT_DEVICES").iter().position(|device| device == nic);
        let service = position.and_then(|position| services.get(position)).ok_or_else(|| {
            format!("SLINGSHOT_DEVICES and SLINGSHOT_SVC_IDS do not cover it: {NO_SERVICE_CURE}")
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

/// Makes RMA trust our descriptors, which saves a cache lookup per operation. It has to come
/// before the domain's first endpoint.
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

fn is_off(variables: Variables, name: &str) -> bool {
    variables(name).is_some_and(|value| {
        ["0", "false", "no", "off"].contains(&value.trim().to_lowercase().as_str())
    })
}

/// The inherited setting, if any, under which cxi moves the wrong bytes for a GPU range that
/// starts inside its allocation: its cache is off while it uses dma-buf.
pub(crate) fn misplaces_inner_ranges(variables: Variables) -> Option<&'static str> {
    if is_off(variables, "FI_HMEM_ROCR_USE_DMABUF") {
        return None;
    }
    let monitor_is_off =
        variables("FI_MR_CACHE_MONITOR").is_some_and(|value| value.trim() == "disabled");
    ["FI_MR_CACHE_MAX_COUNT", "FI_MR_ROCR_CACHE_MONITOR_ENABLED"]
        .into_iter()
        .find(|name| is_off(variables, name))
        .or(monitor_is_off.then_some("FI_MR_CACHE_MONITOR"))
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
        let find = |vni| Credentials::find("cxi0", vni, &given(STEP)).unwrap();
        assert_eq!(find(None), Some(Credentials { service: 9, vni: 2001 }));
        assert_eq!(find(Some(1034)), Some(Credentials { service: 9, vni: 1034 }));
    }

    #[test]
    fn without_a_launcher_the_provider_chooses() {
        assert_eq!(Credentials::find("cxi0", None, &given(&[])), Ok(None));
    }

    #[test]
    fn a_nic_without_a_service_names_the_cure() {
        assert!(
            Credentials::find("cxi2", None, &given(STEP)).unwrap_err().contains("srun --network")
        );
        let garbled = given(&[("SLINGSHOT_VNIS", "x")]);
        assert!(Credentials::find("cxi0", None, &garbled).unwrap_err().contains("SLINGSHOT_VNIS"));
    }

    #[test]
    fn a_disabled_cache_is_harmful_only_with_dmabuf() {
        let off = ("FI_MR_CACHE_MAX_COUNT", "0");
        assert_eq!(misplaces_inner_ranges(&given(&[off])), Some(off.0));
        assert_eq!(misplaces_inner_ranges(&given(&[off, ("FI_HMEM_ROCR_USE_DMABUF", "0")])), None);
        assert_eq!(misplaces_inner_ranges(&given(&[("FI_MR_CACHE_MAX_COUNT", "4096")])), None);
    }
}
