//! Chooses the provider and the NICs, and opens a rail on each.

use super::staffing::{Staffing, Threads};
use super::{Opened, Role, host, network};
use crate::chores::Chores;
use crate::error::{Error, Result};
use crate::fabric::cxi::{self, Credentials};
use crate::fabric::{Info, Profile, SHM};
use crate::settings::Settings;
use crate::sys::libfabric::Libfabric;

/// Hosts have many virtual interfaces, and more sockets than this gain nothing.
const MAX_SOFTWARE_RAILS: usize = 8;
const MAX_HARDWARE_RAILS: usize = 32;

/// A NIC's first rail, and what opens more.
struct FirstStream {
    opened: Opened,
    info: Info,
}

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

/// Opens the rails of the best network and then those for this host, and shares them among workers.
pub(crate) fn open_rails(
    settings: &Settings,
    threads: Threads,
    chores: &Chores,
) -> Result<Vec<Opened>> {
    let library = Libfabric::get().map_err(|reason| Error::Library(reason.into()))?;
    let choice =
        Choice::new(settings.provider.as_deref(), cxi::environment("FI_PROVIDER").as_deref());
    let nics = match open_network(library, &choice.networks, settings, chores) {
        Ok(nics) => nics,
        Err(Error::NoProvider(_)) if choice.networks.is_empty() && choice.same_host => Vec::new(),
        Err(error @ Error::NoProvider(_)) if choice.same_host && settings.nics.is_empty() => {
            tracing::warn!("only peers on this host can be reached: {error}");
            Vec::new()
        }
        Err(error) => return Err(error),
    };
    let hardware =
        || nics.iter().map(|nic| &nic.opened.traits).filter(|t| t.role == Role::Hardware);
    let nic_takes_gpu = hardware().any(|traits| traits.takes_gpu);
    let staffing = Staffing::new(threads, nics.len(), hardware().count() > 0, choice.same_host);

    let mut rails = Assignment { staffing: &staffing, rails: Vec::new() };
    for (nic, FirstStream { opened, info }) in nics.into_iter().enumerate() {
        let profile = opened.traits.profile;
        rails.add(opened, &staffing.streams(nic), || {
            let another = |info| network::open(info, profile, None, settings.timeout, chores);
            info.try_clone().and_then(another).map_err(|error| error.to_string())
        });
    }
    if choice.same_host {
        match host::open_first_copier() {
            Ok(first) => {
                rails.add(first, &staffing.copiers(), host::open_another_copier);
                if let Some(shm) = (!nic_takes_gpu).then(|| host::open_shm(library)).flatten() {
                    rails.add(shm, &[staffing.loner()], || Err(String::new()));
                }
            }
            Err(error) if rails.rails.is_empty() => return Err(error),
            Err(error) => {
                tracing::warn!("peers on this host are reached through the network: {error}")
            }
        }
    }
    Ok(rails.rails)
}

/// The rails so far, each with its NIC and its worker.
struct Assignment<'a> {
    staffing: &'a Staffing,
    rails: Vec<Opened>,
}

impl Assignment<'_> {
    /// Gives each of `workers` a stream on one NIC, for as long as more can be opened.
    fn add(
        &mut self,
        first: Opened,
        workers: &[usize],
        another: impl Fn() -> Result<Opened, String>,
    ) {
        let nic = self.rails.last().map_or(0, |last| last.traits.address.nic + 1);
        let (name, mut first) = (first.traits.name.clone(), Some(first));
        // The express stream is worth more than a second one for bulk.
        let (leading, rest) = workers.split_at(1);
        let order = leading.iter().chain(rest.last()).chain(&rest[..rest.len().saturating_sub(1)]);
        for (count, &worker) in order.enumerate() {
            let mut opened = match first.take().map_or_else(&another, Ok) {
                Ok(opened) => opened,
                Err(reason) => {
                    let wanted = workers.len();
                    return tracing::warn!(
                        "{name} has {count} streams in place of {wanted}, which is slower: {reason}"
                    );
                }
            };
            let traits = &mut opened.traits;
            traits.place = self.rails.iter().filter(|other| other.traits.worker == worker).count();
            (traits.worker, traits.address.nic) = (worker, nic);
            traits.address.express = self.staffing.is_express(worker);
            self.rails.push(opened);
        }
    }
}

fn open_network(
    library: &'static Libfabric,
    providers: &[String],
    settings: &Settings,
    chores: &Chores,
) -> Result<Vec<FirstStream>> {
    let (mut passed_over, mut seen) = (Vec::new(), Vec::new());
    for provider in providers {
        let profile = Profile::of(provider);
        let mut domains = Info::domains(library, provider, profile);
        seen.extend(domains.iter().map(Info::domain));
        if domains.is_empty() {
            if profile.is_installed() {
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
            match open_nic(info, profile, settings, chores) {
                Ok(rail) => rails.push(rail),
                Err(reason) => failures.push(Error::Fabric { nic, reason }),
            }
        }
        // Whoever has Slingshot wants it, and would not notice a fall to tcp.
        if let Some(error) = failures.first().filter(|_| {
            rails.is_empty() && (profile.device_class.is_some() || providers.len() == 1)
        }) {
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
    chores: &Chores,
) -> Result<FirstStream, String> {
    if info.link_is_down() {
        return Err("its link is down".into());
    }
    let mut network = None;
    if profile.virtual_networks {
        let default = Credentials::default_of(&info);
        let credentials =
            Credentials::find_or(&info.domain(), settings.vni, default, &cxi::environment)?;
        network = Some(
            credentials.map(|credentials| format!("VNI {}", credentials.vni)).unwrap_or_default(),
        );
        credentials.inspect(|credentials| credentials.apply(&mut info));
    }
    let open = |copy| network::open(copy, profile, network.clone(), settings.timeout, chores);
    let opened = info.try_clone().and_then(open);
    opened.map(|opened| FirstStream { opened, info }).map_err(|error| match network {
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
