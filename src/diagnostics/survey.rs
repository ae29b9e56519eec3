//! Which providers and NICs an engine uses, and why it skips the others.

use std::net::IpAddr;

use serde::Serialize;
use slingrail_topology::PciAddress;

use super::{credentials, load, providers};
use crate::addresses::{Address, Usage};
use crate::error::{Error, Result};
use crate::fabric::{Info, Profile, SHM, cxi, unlisted};
use crate::rail::{self, RailAttributes, Role, Threads};
use crate::settings::Settings;
use crate::sys::blocking::BlockingPool;
use crate::sys::libfabric::Libfabric;

const CANNOT_LISTEN: &str = "nothing can listen there; FI_LOG_LEVEL=warn shows why";

/// The result of opening an engine's rails.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Survey {
    /// A verdict for each provider that libfabric has or that an engine looks for, best first.
    pub verdicts: Vec<Verdict>,
    /// Why no engine can start, if none can.
    pub failure: Option<Error>,
}

/// Whether and how an engine uses one provider.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Verdict {
    /// The provider, without layers.
    pub provider: String,
    /// Whether the provider reaches other hosts.
    pub is_network: bool,
    /// Whether NICs move the data, rather than the CPU.
    pub is_hardware: bool,
    /// Why the provider is not used, or `None` if it is.
    pub passed_over: Option<String>,
    /// The provider's domains, if it is used.
    pub nics: Vec<NicVerdict>,
    /// This host's IP addresses, if the provider is used and listens on IP addresses.
    pub addresses: Vec<AddressVerdict>,
}

/// Whether and how an engine uses one IP address.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct AddressVerdict {
    /// The interface's name.
    pub interface: String,
    /// The address.
    pub address: IpAddr,
    /// Why the address has no rail of its own, or `None` if it has one.
    pub passed_over: Option<String>,
    /// Whether peers still try this address when no other answers.
    pub is_standby: bool,
}

/// Whether and how an engine uses one domain of a chosen provider.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct NicVerdict {
    /// The domain's name.
    pub name: String,
    /// The NIC's PCI address, if the provider reports it.
    pub pci_bus_id: Option<PciAddress>,
    /// Why the NIC is not used, or `None` if it is.
    pub passed_over: Option<String>,
    /// Whether the NIC would be used if it worked.
    pub is_faulty: bool,
    /// The Slingshot VNI that the NIC is opened on, unless that is left to the provider.
    pub vni: Option<u16>,
    /// The Slingshot service that grants that VNI.
    pub service: Option<u32>,
}

/// Opens the rails that an engine would, closes them again, and explains the choice.
pub fn survey(settings: &Settings) -> Result<Survey> {
    let settings = &settings.clone().with_environment()?;
    let (rails, failure) = match open(settings) {
        Ok(rails) => (rails, None),
        Err(error) => (Vec::new(), Some(error)),
    };
    let present: Vec<_> = providers()?.into_iter().map(|provider| provider.name).collect();
    let mut names: Vec<_> = Profile::networks().chain([&SHM]).map(|profile| profile.name).collect();
    // Utility (`ofi_`) and offload (`off_`) providers carry nothing by themselves.
    for name in present.iter().filter(|name| !name.starts_with("ofi_") && !name.starts_with("off_"))
    {
        if !names.contains(&name.as_str()) {
            names.push(name);
        }
    }
    let surveyor = Surveyor { library: load()?, settings, rails, present: &present };
    Ok(Survey {
        verdicts: names.into_iter().map(|name| surveyor.provider(name)).collect(),
        failure,
    })
}

fn open(settings: &Settings) -> Result<Vec<RailAttributes>> {
    let rails = rail::open_rails(settings, Threads::One, &BlockingPool::default())?;
    Ok(rails.into_iter().map(|opened| opened.attributes).collect())
}

struct Surveyor<'a> {
    library: &'static Libfabric,
    settings: &'a Settings,
    rails: Vec<RailAttributes>,
    present: &'a [String],
}

impl Surveyor<'_> {
    fn provider(&self, name: &str) -> Verdict {
        let domains = Info::domains(self.library, name, Profile::of(name));
        let is_network = name != SHM.name;
        let is_used = self.rails.iter().any(|rail| rail.address.provider == name);
        let mut addresses = Vec::new();
        let (passed_over, nics) = if is_used && Profile::of(name).connected {
            let judged = rail::interfaces::judged(&domains, &self.settings.nics);
            addresses = judged.into_iter().map(|judged| self.address(judged)).collect();
            (None, self.interfaces(&addresses))
        } else if is_used {
            let down = Info::unlisted_nics(&domains, Profile::of(name));
            let listed = domains.iter().map(|info| self.nic(name, info));
            (None, listed.chain(down.into_iter().map(|nic| self.unlisted(nic))).collect())
        } else if let Some(filter) = hiding_filter(name).filter(|_| domains.is_empty()) {
            (Some(format!("FI_PROVIDER={filter} hides it")), Vec::new())
        } else if !self.present.iter().any(|present| present == name) {
            (Some("this libfabric lacks it, or it finds no device".into()), Vec::new())
        } else if domains.is_empty() {
            (Some("it finds no device with RMA and reliable, ordered messages".into()), Vec::new())
        } else {
            (Some(if is_network { self.why_not(name) } else { self.why_not_shm() }), Vec::new())
        };
        let is_hardware = !Profile::of(name).software;
        Verdict { provider: name.into(), is_network, is_hardware, passed_over, nics, addresses }
    }

    fn address(&self, (Address { interface, ip, .. }, usage): (Address, Usage)) -> AddressVerdict {
        let mut listen_addresses =
            self.rails.iter().flat_map(|rail| &rail.address.listen_addresses);
        let (passed_over, is_standby) = match usage {
            Usage::Unused(reason) => (Some(reason), false),
            _ if !listen_addresses.any(|listen_address| listen_address.at.ip() == ip) => {
                (Some(CANNOT_LISTEN), false)
            }
            Usage::Standby(reason) => (Some(reason), true),
            Usage::Rail => (None, false),
        };
        AddressVerdict {
            interface,
            address: ip,
            passed_over: passed_over.map(Into::into),
            is_standby,
        }
    }

    /// A verdict for each interface, taken from its best address.
    fn interfaces(&self, addresses: &[AddressVerdict]) -> Vec<NicVerdict> {
        let mut best: Vec<_> = addresses.iter().collect();
        best.sort_by_key(|it| (&it.interface, it.passed_over.is_some(), !it.is_standby));
        best.dedup_by_key(|it| it.interface.clone());
        let nic = |best: &AddressVerdict| NicVerdict {
            name: best.interface.clone(),
            pci_bus_id: self
                .rails
                .iter()
                .find(|it| it.name == best.interface)
                .and_then(|it| it.pci),
            passed_over: best.passed_over.clone(),
            is_faulty: best.passed_over.as_deref() == Some(CANNOT_LISTEN),
            vni: None,
            service: None,
        };
        best.into_iter().map(nic).collect()
    }

    fn why_not(&self, name: &str) -> String {
        let named = self.settings.provider.as_deref().map(Profile::core_of);
        if let Some(named) = named.filter(|&named| named != name) {
            return format!("the setting `provider` names {named}");
        }
        let rank = |name: &str| Profile::networks().position(|profile| profile.name == name);
        let chosen = self.rails.iter().find(|rail| rail.role.is_network());
        let chosen = chosen.map(|rail| rail.address.provider.as_str());
        if let Some(chosen) = chosen.filter(|&chosen| rank(chosen) < rank(name)) {
            return format!("{chosen} is preferred");
        }
        if named.is_none() && rank(name).is_none() {
            return format!("it is used only when named, as in SLINGRAIL_PROVIDER={name}");
        }
        match open(&Settings { provider: Some(name.into()), ..self.settings.clone() }) {
            Err(Error::NoProvider(reason)) => reason,
            Err(error) => error.to_string(),
            Ok(_) => format!(
                "a better provider failed; set SLINGRAIL_PROVIDER={name} to do without that"
            ),
        }
    }

    fn why_not_shm(&self) -> String {
        let reason = if !self.rails.iter().any(|rail| rail.role == Role::Host) {
            "the same-host path is off, by `same_host` or by the choice of provider"
        } else if self.rails.iter().any(|rail| rail.takes_gpu) {
            "the NICs carry GPU memory within this host too"
        } else {
            "it takes no GPU memory, and the kernel copies host memory within this host"
        };
        reason.into()
    }

    fn unlisted(&self, name: String) -> NicVerdict {
        let is_faulty = rail::is_missed(&name, self.settings);
        let reason = match is_faulty || self.settings.nics.is_empty() {
            true => unlisted::explain(&name),
            false => "the setting `nics` leaves it out".into(),
        };
        let (pci_bus_id, vni, service) = Default::default();
        NicVerdict { name, pci_bus_id, passed_over: Some(reason), is_faulty, vni, service }
    }

    fn nic(&self, provider: &str, info: &Info) -> NicVerdict {
        let (name, pci_bus_id, nics) = (info.domain(), info.pci_address(), &self.settings.nics);
        let is_named = |nic: &String| {
            nic.eq_ignore_ascii_case(&name) || nic.parse().is_ok_and(|pci| pci_bus_id == Some(pci))
        };
        let is_used =
            |rail: &RailAttributes| rail.address.provider == provider && rail.name == name;
        let (passed_over, is_faulty) = if self.rails.iter().any(is_used) {
            (None, false)
        } else if !nics.is_empty() && !nics.iter().any(is_named) {
            (Some("the setting `nics` leaves it out".into()), false)
        } else if info.link_is_down() {
            (Some("its link is down".into()), true)
        } else if info.is_loopback() {
            (Some("loopback reaches no other host".into()), false)
        } else {
            let (provider, nics) = (Some(provider.into()), vec![name.clone()]);
            match open(&Settings { provider, nics, ..self.settings.clone() }) {
                Ok(_) => {
                    (Some("there are enough rails; name it in `nics` to use it".into()), false)
                }
                Err(Error::Fabric { reason, .. }) => (Some(reason), true),
                Err(error) => (Some(error.to_string()), true),
            }
        };
        let credentials = Profile::of(provider)
            .virtual_networks
            .then(|| credentials(info, self.settings).ok().flatten())
            .flatten();
        let (vni, service) = credentials.map(|found| (found.vni, found.service)).unzip();
        NicVerdict { name, pci_bus_id, passed_over, is_faulty, vni, service }
    }
}

/// The value of `FI_PROVIDER`, if that leaves `provider` out.
fn hiding_filter(provider: &str) -> Option<String> {
    let filter = cxi::environment("FI_PROVIDER").filter(|filter| !filter.trim().is_empty())?;
    let mut names = filter.trim().trim_start_matches('^').split([',', ';']);
    let is_listed = names.any(|name| name.trim().eq_ignore_ascii_case(provider));
    (is_listed == filter.trim().starts_with('^')).then_some(filter)
}
