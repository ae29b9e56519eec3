//! `slingrail info`: what `fi_info` shows, and what slingrail makes of it.

mod text;

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use serde::Serialize;
use slingrail::diagnostics::{self, Filter, Offer, Provider, Survey, Verdict, Version};
use slingrail::topology::PciAddress;
use slingrail::{Device, Error, Runtime, Settings};

use crate::failure::Failure;
use crate::output::Output;
use crate::topo;

const AFTER_HELP: &str = "\
The flags and the first lines of each entry are those of fi_info. To learn which GPU interfaces
really register, it registers a small buffer on each domain that offers to take one.

Examples:
  slingrail info -p cxi
  slingrail info -t FI_EP_RDM -c 'FI_RMA|FI_HMEM'
  slingrail info -l
  slingrail info --json | jq '.providers[] | {provider, passed_over}'

Exit codes:
  0  Success
  1  Nothing matches
  2  A bad argument or setting
  3  libfabric was not found";

/// Show what libfabric offers, as fi_info does, and what slingrail makes of it
#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct InfoOptions {
    /// Only this provider, such as cxi or tcp
    #[arg(short, long, value_name = "NAME")]
    provider: Option<String>,

    /// Only this domain, such as cxi0
    #[arg(short, long, value_name = "NAME")]
    domain: Option<String>,

    /// Only this endpoint type, such as FI_EP_RDM
    #[arg(short = 't', long = "ep_type", alias = "ep-type", value_name = "TYPE")]
    endpoint_type: Option<String>,

    /// Only with these capabilities, such as 'FI_RMA|FI_HMEM'
    #[arg(short, long, value_name = "CAPS")]
    caps: Vec<String>,

    /// List the providers, with or without a device
    #[arg(short, long, conflicts_with_all = ["domain", "endpoint_type", "caps", "verbose"])]
    list: bool,

    /// Show every attribute
    #[arg(short, long)]
    verbose: bool,
}

#[derive(Serialize)]
struct InfoReport {
    libfabric: Version,
    library: PathBuf,
    #[serde(skip_serializing_if = "Option::is_none")]
    list: Option<Vec<Provider>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    offers: Option<Vec<Listed>>,
    providers: Vec<Verdict>,
    /// Why no engine can start, if none can.
    failure: Option<String>,
}

#[derive(Serialize)]
struct Listed {
    #[serde(flatten)]
    offer: Offer,
    nearest_gpus: Vec<PciAddress>,
    gpu_interfaces: Interfaces,
    /// Why slingrail does not use this provider on this domain.
    passed_over: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    attributes: Option<String>,
}

type Interfaces = BTreeMap<&'static str, Trial>;

#[derive(Clone, Serialize)]
struct Trial {
    registers: bool,
    reason: Option<String>,
}

pub fn run(arguments: &InfoOptions, output: &Output) -> Result<(), Failure> {
    let settings = Settings::default().with_environment()?;
    let libfabric = diagnostics::libfabric()?;
    let wanted = arguments.provider.as_deref().filter(|name| !name.starts_with('^')).map(core_of);
    let is_wanted = |name: &str| wanted.is_none_or(|wanted| wanted.eq_ignore_ascii_case(name));
    let (mut list, mut offers) = (None, None);
    if arguments.list {
        list = Some(Vec::from_iter(
            diagnostics::providers()?.into_iter().filter(|provider| is_wanted(&provider.name)),
        ));
    } else {
        offers = Some(diagnostics::offers(&arguments.filter())?);
    }
    let is_empty =
        list.as_ref().is_none_or(Vec::is_empty) && offers.as_ref().is_none_or(Vec::is_empty);
    let survey = diagnostics::survey(&settings)?;
    let report = InfoReport {
        libfabric: libfabric.version,
        library: libfabric.library,
        list,
        offers: offers.map(|offers| {
            entries(offers, arguments, &survey, &libfabric.built_for, &settings, output)
        }),
        providers: survey
            .verdicts
            .into_iter()
            .filter(|verdict| is_wanted(&verdict.provider))
            .collect(),
        failure: survey.failure.map(|error| error.to_string()),
    };
    output.report(&report, |painter| text::describe(&report, painter))?;
    if is_empty {
        return Err(Failure::Failed("nothing matches; `slingrail info -l` lists the providers, and FI_LOG_LEVEL=info shows their reasons".into()));
    }
    Ok(())
}

impl InfoOptions {
    fn filter(&self) -> Filter {
        let mut filter = Filter::default();
        filter.provider = self.provider.clone();
        filter.domain = self.domain.clone();
        filter.endpoint_type = self.endpoint_type.clone();
        filter.capabilities =
            self.caps.iter().flat_map(|list| list.split(['|', ','])).map(String::from).collect();
        filter
    }
}

/// The provider under any layers, as `tcp` is in `tcp;ofi_rxm`.
fn core_of(provider: &str) -> &str {
    provider.split(';').next().unwrap_or(provider)
}

fn entries(
    offers: Vec<Offer>,
    arguments: &InfoOptions,
    survey: &Survey,
    built_for: &[Runtime],
    settings: &Settings,
    output: &Output,
) -> Vec<Listed> {
    let topology = topo::load(None).inspect_err(|error| output.warn(error)).ok();
    let devices = Device::all().inspect_err(|error| output.warn(error)).unwrap_or_default();
    let mut tried: HashMap<(String, String), Interfaces> = HashMap::new();
    let entry = |mut offer: Offer| {
        complete_from_sysfs(&mut offer);
        let interfaces = tried
            .entry((core_of(&offer.provider).into(), offer.domain.clone()))
            .or_insert_with(|| {
                let trial = |runtime| {
                    (
                        interface(runtime),
                        try_interface(&offer, runtime, &devices, built_for, settings),
                    )
                };
                Runtime::ALL.map(trial).into()
            });
        Listed {
            nearest_gpus: topology
                .as_ref()
                .zip(offer.pci_bus_id)
                .map(|(topology, nic)| topology.gpus_near_nic(nic))
                .unwrap_or_default(),
            gpu_interfaces: interfaces.clone(),
            passed_over: passed_over(&offer, survey),
            attributes: arguments.verbose.then(|| offer.attributes.clone()),
            offer,
        }
    };
    offers.into_iter().map(entry).collect()
}

/// The IP providers name a network interface, but say nothing of its hardware.
fn complete_from_sysfs(offer: &mut Offer) {
    let interface = Path::new("/sys/class/net").join(&offer.domain);
    let pci_bus_id = || {
        let device = interface.join("device").canonicalize().ok()?;
        device.iter().rev().find_map(|name| name.to_str()?.parse().ok())
    };
    let speed = || {
        fs::read_to_string(interface.join("speed"))
            .ok()?
            .trim()
            .parse::<u64>()
            .ok()?
            .checked_mul(1_000_000)
    };
    offer.pci_bus_id = offer.pci_bus_id.or_else(pci_bus_id);
    offer.bits_per_second = offer.bits_per_second.or_else(speed);
}

fn interface(runtime: Runtime) -> &'static str {
    if runtime == Runtime::Hip { "FI_HMEM_ROCR" } else { "FI_HMEM_CUDA" }
}

fn try_interface(
    offer: &Offer,
    runtime: Runtime,
    devices: &[Device],
    built_for: &[Runtime],
    settings: &Settings,
) -> Trial {
    let device = devices.iter().find(|device| device.runtime() == runtime);
    let reason = match device
        .map(|device| diagnostics::try_gpu_memory(&offer.provider, &offer.domain, device, settings))
    {
        Some(Ok(true)) => None,
        _ if !built_for.contains(&runtime) => Some("this libfabric was built without it".into()),
        None => Some(format!("there is no {runtime} device to try it with")),
        Some(Ok(false)) => Some("the provider takes no GPU memory for RMA".into()),
        Some(Err(Error::Fabric { reason, .. })) => Some(reason),
        Some(Err(error)) => Some(error.to_string()),
    };
    Trial { registers: reason.is_none(), reason }
}

fn passed_over(offer: &Offer, survey: &Survey) -> Option<String> {
    let Some(verdict) =
        survey.verdicts.iter().find(|verdict| verdict.provider == core_of(&offer.provider))
    else {
        return Some("it is a layer over other providers".into());
    };
    verdict.passed_over.clone().or_else(|| {
        match verdict.nics.iter().find(|nic| nic.name == offer.domain) {
            Some(nic) => nic.passed_over.clone(),
            None => Some("the domain lacks RMA, or an address that peers can use".into()),
        }
    })
}
