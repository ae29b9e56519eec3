//! Chooses the provider and the NICs, and opens a rail on each.

use super::{Rail, Role, Traits, host, network};
use crate::error::{Error, Result};
use crate::fabric::cxi::{self, Credentials};
use crate::fabric::{Info, Profile, SHM};
use crate::settings::Settings;
use crate::sys::libfabric::Libfabric;

/// Hosts have many virtual interfaces, and more sockets than this gain nothing.
const MAX_SOFTWARE_RAILS: usize = 8;
const MAX_HARDWARE_RAILS: usize = 32;

pub(super) type Opened = (Traits, Box<dyn Rail>);

/// The providers that the settings and `FI_PROVIDER` leave open.
#[derive(Debug, PartialEq)]
struct Choice {
    /// Best first.
    networks: Vec<String>,
    same_host: bool,
}

impl Choice {
    fn new(setting: Option<&str>, variable: Option<&str>) -> Self {
        let variable = variable.unwrap_or_default().to_lowercase();
        let list = setting.unwrap_or(variable.trim());
        let excluding = list.starts_with('^');
        let names =
            list.trim_start_matches('^').split(',').map(|name| Profile::core_of(name.trim()));
        let names: Vec<_> =
            names.filter(|name| !name.is_empty() && !name.starts_with("ofi_")).collect();
        let allows = |name: &str| names.is_empty() || names.contains(&name) != excluding;
        let known = Profile::networks().map(|profile| profile.name).filter(|name| allows(name));
        let others =
            names.iter().copied().filter(|name| !excluding && Profile::of(name).name.is_empty());
        Self {
            networks: others.chain(known).map(Into::into).collect(),
            same_host: allows(SHM.name),
        }
    }
}

/// Opens the rails of the best network, and then those for this host.
pub(crate) fn open_rails(settings: &Settings) -> Result<Vec<Opened>> {
    let library = Libfabric::get().map_err(|reason| Error::Library(reason.into()))?;
    let choice =
        Choice::new(settings.provider.as_deref(), cxi::environment("FI_PROVIDER").as_deref());
    let mut rails = match open_network(library, &choice.networks, settings) {
        Ok(rails) => rails,
        Err(Error::NoProvider(_)) if choice.networks.is_empty() && choice.same_host => Vec::new(),
        Err(error @ Error::NoProvider(_)) if choice.same_host && settings.nics.is_empty() => {
            tracing::warn!("only peers on this host can be reached: {error}");
            Vec::new()
        }
        Err(error) => return Err(error),
    };
    if choice.same_host {
        let nic_takes_gpu =
            rails.iter().any(|(traits, _)| traits.role == Role::Hardware && traits.takes_gpu);
        match host::open(library, !nic_takes_gpu) {
            Ok(same_host) => rails.extend(same_host),
            Err(error) if rails.is_empty() => return Err(error),
            Err(error) => {
                tracing::warn!("peers on this host are reached through the network: {error}")
            }
        }
    }
    Ok(rails)
}

fn open_network(
    library: &'static Libfabric,
    providers: &[String],
    settings: &Settings,
) -> Result<Vec<Opened>> {
    let (mut passed_over, mut seen) = (Vec::new(), Vec::new());
    for provider in providers {
        let profile = Profile::of(provider);
        let mut domains = Info::domains(library, provider, profile);
        seen.extend(domains.iter().map(Info::domain));
        if domains.is_empty() {
            if profile.slingshot && cxi::is_installed() {
                tracing::warn!(
                    "this machine has Slingshot NICs, but this libfabric offers no cxi; load the \
                     site's libfabric, and give a container /dev/cxi* and libcxi"
                );
            }
            passed_over.push(format!("{provider} offers no domain"));
            continue;
        }
        if !keep_wanted(&mut domains, &settings.nics, profile) {
            continue;
        }
        let (mut rails, mut failures) = (Vec::new(), Vec::new());
        for info in domains {
            let nic = info.domain();
            match open_nic(info, profile, settings) {
                Ok(rail) => rails.push(rail),
                Err(reason) => failures.push(Error::Fabric { nic, reason }),
            }
        }
        // Whoever has Slingshot wants it, and would not notice a fall to tcp.
        if let Some(error) = failures
            .first()
            .filter(|_| rails.is_empty() && (profile.slingshot || providers.len() == 1))
        {
            return Err(error.clone());
        }
        failures.iter().for_each(|error| tracing::warn!("skipping {error}"));
        if !rails.is_empty() {
            return Ok(rails);
        }
        passed_over.push(format!("no domain of {provider} opens"));
    }
    if !settings.nics.is_empty() && !seen.is_empty() {
        let (wanted, seen) = (settings.nics.join(","), seen.join(", "));
        passed_over = vec![format!(
            "no provider has all of nics={wanted} in working order (the domains are {seen})"
        )];
    }
    if let Some(filter) = cxi::environment("FI_PROVIDER") {
        passed_over.push(format!("FI_PROVIDER is {filter:?}"));
    }
    Err(Error::NoProvider(passed_over.join(", ")))
}

/// Narrows `domains` to those to open. Says whether they include every one of `nics`.
fn keep_wanted(domains: &mut Vec<Info>, nics: &[String], profile: &Profile) -> bool {
    let is = |info: &Info, nic: &String| {
        info.domain().eq_ignore_ascii_case(nic)
            || nic.parse().ok().is_some_and(|pci| info.pci_address() == Some(pci))
    };
    if !nics.iter().all(|nic| domains.iter().any(|info| is(info, nic))) {
        return false;
    }
    if !nics.is_empty() {
        domains.retain(|info| nics.iter().any(|nic| is(info, nic)));
    } else if domains.iter().any(|info| !info.is_loopback()) {
        domains.retain(|info| !info.is_loopback());
    }
    // A NIC that was asked for by name stays, so that its failure to open is reported.
    if nics.is_empty() && domains.iter().any(|info| !info.link_is_down()) {
        for down in domains.extract_if(.., |info| info.link_is_down()) {
            tracing::info!("skipping {}: its link is down", down.domain());
        }
    }
    domains.truncate(if profile.software { MAX_SOFTWARE_RAILS } else { MAX_HARDWARE_RAILS });
    true
}

fn open_nic(
    mut info: Info,
    profile: &'static Profile,
    settings: &Settings,
) -> Result<Opened, String> {
    if info.link_is_down() {
        return Err("its link is down".into());
    }
    let mut network = None;
    if profile.slingshot {
        let default = Credentials::default_of(&info);
        let credentials =
            Credentials::find_or(&info.domain(), settings.vni, default, &cxi::environment)?;
        network = Some(
            credentials.map(|credentials| format!("VNI {}", credentials.vni)).unwrap_or_default(),
        );
        credentials.inspect(|credentials| credentials.apply(&mut info));
    }
    network::open(info, profile, network.clone(), settings.timeout).map_err(|error| match network {
        Some(vni) if error.call == "fi_domain" && vni.is_empty() => {
            format!("{error}: {}", cxi::NO_SERVICE_CURE)
        }
        Some(_) if error.code == libc::ENOSPC => format!(
            "{error}: the job has used up its endpoints or list entries on this NIC; give each \
             process its own NICs with `nics`, or register fewer regions"
        ),
        Some(vni) if matches!(error.call, "fi_domain" | "fi_enable") => format!(
            "{error}: no service may be there, or none with {vni}; {}",
            cxi::NO_SERVICE_CURE
        ),
        _ => error.to_string(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn naming_a_network_provider_either_way_turns_the_same_host_path_off() {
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
