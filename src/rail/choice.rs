//! Which providers the user allows, and whether the one in use is a fallback.

use crate::fabric::{Profile, SHM, cxi, listing, startup, unlisted};
use crate::settings::Settings;

/// The providers that the settings and `FI_PROVIDER` allow.
#[derive(Debug, PartialEq)]
pub(super) struct Choice {
    /// Best first.
    pub networks: Vec<String>,
    pub same_host: bool,
    /// Only networks were asked for, so the same-host path alone will not do.
    pub needs_network: bool,
}

impl Choice {
    pub fn of(settings: &Settings) -> Self {
        let variable = cxi::environment("FI_PROVIDER");
        let choice = Self::new(settings.provider.as_deref(), variable.as_deref());
        Self { same_host: settings.same_host.unwrap_or(choice.same_host), ..choice }
    }

    fn new(setting: Option<&str>, variable: Option<&str>) -> Self {
        let variable = variable.unwrap_or_default().to_lowercase();
        let list = setting.unwrap_or(variable.trim());
        let excluding = list.starts_with('^');
        let entries = || list.split(',').map(|name| Profile::core_of(name.trim()));
        let names = entries().filter(|name| excluding || !name.starts_with('^'));
        let names = names.map(|name| name.trim_start_matches('^'));
        let names: Vec<_> =
            names.filter(|name| !name.is_empty() && !name.starts_with("ofi_")).collect();
        let allows = |name: &str| names.is_empty() || names.contains(&name) != excluding;
        let known = Profile::networks().map(|profile| profile.name).filter(|name| allows(name));
        let others =
            names.iter().copied().filter(|name| !excluding && Profile::of(name).name.is_empty());
        // Sites set their RDMA provider for every job, while naming tcp is meant to force the network.
        let names_rdma = !excluding
            && Profile::networks()
                .any(|profile| !profile.software && names.contains(&profile.name));
        let bars_shm = entries().any(|name| name.strip_prefix('^') == Some(SHM.name));
        Self {
            networks: others.chain(known).map(Into::into).collect(),
            same_host: (allows(SHM.name) || names_rdma) && !bars_shm,
            needs_network: !allows(SHM.name),
        }
    }
}

/// Whether the settings would select this NIC, had libfabric listed it.
pub(crate) fn is_missed(nic: &String, settings: &Settings) -> bool {
    settings.nics.contains(nic) || settings.nics.is_empty() && !unlisted::is_filtered_out(nic)
}

/// Why a machine with Slingshot NICs uses `provider` in their place, unless that was asked for.
pub(crate) fn slingshot_fallback(settings: &Settings, provider: Option<&str>) -> Option<String> {
    let (cxi, nics) = Profile::networks()
        .map(|profile| (profile, (profile.installed_nics)()))
        .find(|(_, nics)| !nics.is_empty())?;
    let is_wanted = Choice::of(settings).networks.iter().any(|name| name == cxi.name)
        && settings.nics.iter().all(|nic| nics.contains(nic));
    if !is_wanted || provider == Some(cxi.name) {
        return None;
    }
    let providers = listing::providers(startup::libfabric().ok()?).unwrap_or_default();
    let cause = if providers.iter().any(|info| info.provider() == cxi.name) {
        let nic = nics.iter().find(|nic| is_missed(nic, settings)).unwrap_or(&nics[0]);
        format!("libfabric lists none of them, and as for {nic}, {}", unlisted::explain(nic))
    } else {
        "this libfabric has no cxi provider; load the site's libfabric, with its libcxi".into()
    };
    let instead = provider.map_or("no other host can be reached".into(), |name| {
        format!("{name} is used, which is far slower")
    });
    Some(format!(
        "this machine has Slingshot NICs ({}), but {instead}: {cause}, or ask for tcp with SLINGRAIL_PROVIDER=tcp",
        nics.join(", ")
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn naming_an_rdma_network_keeps_the_same_host_path_and_naming_tcp_does_not() {
        for (setting, variable, networks, same_host) in [
            (None, None, "cxi efa verbs tcp", true),
            (None, Some(" "), "cxi efa verbs tcp", true),
            (Some("tcp;ofi_rxm"), None, "tcp", false),
            (None, Some("TCP,ofi_rxm"), "tcp", false),
            (None, Some("tcp,shm,cxi"), "cxi tcp", true),
            (None, Some("^efa,verbs"), "cxi tcp", true),
            (None, Some("^shm"), "cxi efa verbs tcp", false),
            (None, Some("opx"), "opx", false),
            (Some("shm"), None, "", true),
            (Some("cxi"), None, "cxi", true),
            (None, Some("cxi"), "cxi", true),
            (None, Some("verbs,ofi_rxm"), "verbs", true),
            (None, Some("cxi,^shm"), "cxi", false),
            (None, Some("^cxi,shm"), "efa verbs tcp", false),
            (Some("tcp"), Some("cxi"), "tcp", false),
        ] {
            let choice = Choice::new(setting, variable);
            assert_eq!(
                (choice.networks.join(" ").as_str(), choice.same_host),
                (networks, same_host),
                "{setting:?} {variable:?}"
            );
        }
    }
}
