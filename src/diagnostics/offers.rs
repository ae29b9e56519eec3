//! The providers and domains that libfabric lists.

use serde::Serialize;
use slingrail_topology::PciAddress;

use super::{Version, load};
use crate::error::{Error, Result};
use crate::fabric::listing::{self, Hints};
use crate::fabric::{FabricError, Info};

/// Narrows [`offers`] as `fi_info`'s flags do. In names such as `FI_RMA`, letter case does not
/// matter, and the prefix may be left out.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Filter {
    /// A provider, such as `cxi` or `tcp;ofi_rxm`.
    pub provider: Option<String>,
    /// A domain, such as `cxi0`.
    pub domain: Option<String>,
    /// An endpoint type, such as `FI_EP_RDM`.
    pub endpoint_type: Option<String>,
    /// Capabilities, such as `FI_RMA`, all of which are required.
    pub capabilities: Vec<String>,
}

/// A provider that libfabric has, whether or not it finds a device.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Provider {
    /// The provider's name.
    pub name: String,
    /// The provider's own version, which is not libfabric's.
    pub version: Version,
}

/// One `fi_info` entry: a way to use one domain.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Offer {
    /// The provider, with any layers over it.
    pub provider: String,
    /// The fabric, which for IP providers is the subnet.
    pub fabric: String,
    /// The domain, which is usually a NIC.
    pub domain: String,
    /// The provider's version.
    pub version: Version,
    /// The endpoint type, such as `FI_EP_RDM`.
    pub endpoint_type: String,
    /// The wire protocol, such as `FI_PROTO_CXI`.
    pub protocol: String,
    /// The NIC's PCI address, if the provider reports it.
    pub pci_bus_id: Option<PciAddress>,
    /// The link's speed, if the provider says.
    pub bits_per_second: Option<u64>,
    /// Whether the link was down when libfabric started.
    pub link_is_down: bool,
    /// Every attribute, as `fi_info -v` prints them.
    #[serde(skip)]
    pub attributes: String,
}

/// The providers, in libfabric's order.
pub fn providers() -> Result<Vec<Provider>> {
    let describe = |info: &Info| Provider {
        name: info.provider(),
        version: Version::unpack(info.provider_version()),
    };
    Ok(listing::providers(load()?).map_err(failed)?.iter().map(describe).collect())
}

/// The offers that match `filter`, in libfabric's order.
pub fn offers(filter: &Filter) -> Result<Vec<Offer>> {
    let library = load()?;
    let mut hints = Hints {
        provider: filter.provider.as_deref(),
        domain: filter.domain.as_deref(),
        ..Hints::default()
    };
    if let Some(name) = &filter.endpoint_type {
        hints.endpoint_type = look_up(name, "endpoint type", "FI_EP_", &listing::endpoint_types())?;
    }
    let capabilities = listing::capabilities(library);
    for name in &filter.capabilities {
        hints.capabilities |= look_up(name, "capability", "FI_", &capabilities)?;
    }
    let describe = |info: &Info| Offer {
        provider: info.provider(),
        fabric: info.network(),
        domain: info.domain(),
        version: Version::unpack(info.provider_version()),
        endpoint_type: info.endpoint_type_name(),
        protocol: info.protocol_name(),
        pci_bus_id: info.pci_address(),
        bits_per_second: info.bits_per_second(),
        link_is_down: info.link_is_down(),
        attributes: info.attributes(),
    };
    Ok(listing::offers(library, &hints).map_err(failed)?.iter().map(describe).collect())
}

fn look_up<T: Copy>(name: &str, what: &str, prefix: &str, known: &[(String, T)]) -> Result<T> {
    let wanted = name.trim().to_uppercase();
    let is_wanted = |known: &str| known == wanted || known.strip_prefix(prefix) == Some(&wanted);
    known.iter().find(|(known, _)| is_wanted(known)).map(|&(_, value)| value).ok_or_else(|| {
        let names: Vec<_> = known.iter().map(|(name, _)| name.as_str()).collect();
        Error::InvalidArgument(format!(
            "there is no {what} {name:?}; choose from {}",
            names.join(", ")
        ))
    })
}

fn failed(error: FabricError) -> Error {
    Error::System { action: "list what libfabric offers", reason: error.to_string() }
}
