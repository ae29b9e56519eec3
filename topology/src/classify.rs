//! Identifies GPUs and NICs by their PCI ids alone, since device names are unreliable.

use crate::NicKind;

const AMD: u16 = 0x1002;
const NVIDIA: u16 = 0x10de;
const CRAY: u16 = 0x17db;
const HPE: u16 = 0x1590;
const AMAZON: u16 = 0x1d0f;

const ETHERNET: u16 = 0x0200;
const INFINIBAND: u16 = 0x0207;
const VGA: u16 = 0x0300;
const DISPLAY_3D: u16 = 0x0302;
const DISPLAY_OTHER: u16 = 0x0380;
const INFINIBAND_SERIAL_BUS: u16 = 0x0c06;
const ACCELERATOR: u16 = 0x1200;

/// A PCI function's class, vendor and device ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ids {
    pub class: u16,
    pub vendor: u16,
    pub device: u16,
}

impl Ids {
    pub fn is_gpu(self) -> bool {
        match (self.vendor, self.class, self.device) {
            // ATI's Rage, Radeon 7000 and ES1000, which servers carry as consoles.
            (AMD, VGA, 0x4000..=0x5fff) => false,
            (AMD | NVIDIA, VGA | DISPLAY_3D | DISPLAY_OTHER | ACCELERATOR, _) => true,
            _ => false,
        }
    }

    pub fn is_mi250x(self) -> bool {
        (self.vendor, self.device) == (AMD, 0x7408)
    }

    pub fn nic_kind(self) -> Option<NicKind> {
        Some(match (self.vendor, self.device, self.class) {
            (CRAY, 0x0501, _) | (HPE, 0x0371 | 0x0372, _) => NicKind::Cassini,
            (AMAZON, 0xefa0..=0xefaf, _) => NicKind::Efa,
            (_, _, INFINIBAND | INFINIBAND_SERIAL_BUS) => NicKind::InfiniBand,
            (_, _, ETHERNET) => NicKind::Ethernet,
            (_, _, 0x0201..=0x02ff) => NicKind::Other,
            _ => return None,
        })
    }

    /// A GPU's name. `listed` comes from the exporting machine's PCI list, which is often out of date.
    pub fn gpu_model(self, listed: Option<&str>) -> String {
        let maker = if self.vendor == AMD { "AMD" } else { "NVIDIA" };
        let known = match (self.vendor, self.device) {
            (AMD, 0x66a1) => Some("Vega 20"),
            (AMD, 0x738c) => Some("MI100"),
            (AMD, 0x7408) => Some("MI250X"),
            (AMD, 0x740c) => Some("MI250"),
            (AMD, 0x740f) => Some("MI210"),
            (AMD, 0x74a0) => Some("MI300A"),
            (AMD, 0x74a1) => Some("MI300X"),
            _ => None,
        };
        match known.or(listed) {
            Some(name) => format!("{maker} {name}"),
            None => format!("{maker} {:04x}:{:04x}", self.vendor, self.device),
        }
    }
}
