//! What a bug report needs to know of one side.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use slingrail::vmm::Allocator;
use slingrail::{Device, DeviceError, Engine, Runtime, Settings, diagnostics};

use super::{KEY_VARIABLE, MemoryKind};
use crate::failure::Failure;
use crate::system;

const RELEVANT_PREFIXES: [&str; 5] = ["SLINGRAIL_", "FI_", "SLINGSHOT_", "CXI_", "HSA_"];

#[derive(Clone, Serialize, Deserialize)]
pub struct Machine {
    pub host: String,
    pub kernel: String,
    pub libfabric: String,
    pub gpus: Vec<String>,
    /// The network provider, and the NICs that an engine opens on it.
    pub provider: Option<String>,
    pub nics: Vec<String>,
    /// Why the machine's Slingshot NICs are unused, unless the user chose that.
    pub fallback: Option<String>,
    /// How many CPUs the process may use.
    pub cpus: usize,
    pub environment: BTreeMap<String, String>,
    /// Why there is no GPU memory, and why no VMM memory.
    no_gpu: Option<String>,
    no_vmm: Option<String>,
}

impl Machine {
    pub fn examine(
        engine: &Engine,
        settings: &Settings,
        devices: &Result<Vec<Device>, DeviceError>,
        environment: BTreeMap<String, String>,
    ) -> Result<Self, Failure> {
        let libfabric = diagnostics::libfabric()?;
        let runtime = |runtime: Runtime| {
            let info = runtime.probe().ok()?;
            Some(format!(
                "{} on {runtime} {} in {}",
                info.devices,
                info.version,
                info.library.display()
            ))
        };
        let first = match devices {
            Ok(devices) => devices.first().ok_or("no GPU is visible".to_owned()),
            Err(error) => Err(error.to_string()),
        };
        let vmm = first
            .clone()
            .and_then(|device| Allocator::new(device).map_err(|error| error.to_string()));
        let rails: Vec<_> = engine.rails().into_iter().filter(|rail| rail.is_network).collect();
        let provider = rails.first().map(|rail| rail.provider.clone());
        Ok(Self {
            host: system::host_name(),
            kernel: system::kernel_release(),
            libfabric: format!("{} in {}", libfabric.version, libfabric.library.display()),
            gpus: Runtime::ALL.into_iter().filter_map(runtime).collect(),
            fallback: diagnostics::slingshot_fallback(settings, provider.as_deref()),
            cpus: std::thread::available_parallelism().map_or(1, usize::from),
            provider,
            nics: rails.into_iter().map(|rail| rail.name).collect(),
            environment,
            no_gpu: first.err(),
            no_vmm: vmm.err(),
        })
    }

    /// The variables that bear on a transfer, without our secret.
    pub fn relevant_variables() -> BTreeMap<String, String> {
        let mut variables = system::variables();
        variables.retain(|name, _| {
            let is_relevant = RELEVANT_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
            (is_relevant || name.ends_with("_VISIBLE_DEVICES")) && name != KEY_VARIABLE
        });
        variables
    }

    /// Why the machine has no memory of this kind, if it has none.
    pub fn lacks(&self, kind: MemoryKind) -> Option<String> {
        let reason = match kind {
            MemoryKind::Host => None,
            MemoryKind::Gpu => self.no_gpu.as_ref(),
            MemoryKind::Vmm => self.no_vmm.as_ref(),
        };
        reason.map(|reason| format!("on {}, {reason}", self.host))
    }
}
