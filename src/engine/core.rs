//! What an engine's handles share, and how it is put together.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::crew::{Crew, Staff};
use super::equip::Gpus;
use super::hub::Hub;
use super::placement::Locality;
use super::registrations::Registrations;
use super::seat::Seat;
use super::vmm_route::Aliases;
use super::warden::Warden;
use super::{cores, exit, monitor};
use crate::chores::Chores;
use crate::clock::Clock;
use crate::control::{Control, Inbox};
use crate::error::{Error, Result};
use crate::rail::device::Exporter;
use crate::rail::{self, Opened, Role, Traits};
use crate::settings::Settings;
use crate::sys::fork;
use crate::sys::process::random;
use crate::warnings::Warnings;
use crate::wire::{self, Badge, MAX_NOTIFICATION_BYTES};
use crate::worker::Worker;

pub(super) struct Core {
    pub crew: Arc<Crew>,
    pub name: String,
    pub badge: Badge,
    pub settings: Settings,
    pub rails: Arc<[Traits]>,
    pub registrations: Vec<Arc<Registrations>>,
    pub aliases: Aliases,
    pub locality: Locality,
    pub inbox: Arc<Inbox>,
    pub gpus: Gpus,
    pub warnings: Warnings,
    pub warden: Warden,
    /// Looked for once, since that reads the list of the process's mappings.
    pub rocr_mismatch: OnceLock<Option<String>>,
}

/// The workers that carry packed and staged transfers.
pub(super) fn relaying_workers(rails: &[Traits]) -> u64 {
    rails
        .iter()
        .filter(|rail| rail.role != Role::HostGpu)
        .fold(0, |set, rail| set | 1 << rail.worker)
}

impl Core {
    pub fn open(name: &str, settings: Settings) -> Result<Self> {
        if fork::was_forced() {
            let reason = format!(
                "this process was forked while a thread had been inside libfabric or the log for {:?}, \
                 so their locks may be held; start it with `spawn` or `exec`",
                fork::TIMEOUT
            );
            return Err(Error::System { action: "open an engine", reason });
        }
        let (badge, chores) = (Badge { instance: random(), secret: random() }, Chores::default());
        let opened = rail::open_rails(&settings, cores::threads(&settings), &chores)?;
        let rails: Arc<[Traits]> = opened.iter().map(|opened| opened.traits.clone()).collect();
        let keep =
            |opened: &Opened| Registrations::new(opened.registrar.clone(), opened.traits.profile);
        let registrations = opened.iter().map(keep).map(Arc::new).collect();
        let locality = Locality::new(&settings, &rails)?;

        let clock = Clock::new(Instant::now(), settings.timeout);
        let seats = Worker::share(opened, badge, clock).map(Seat::new).collect::<Result<_, _>>();
        let seats = seats.map_err(Error::system("make an event descriptor"))?;
        let inbox = Arc::new(
            Inbox::new(settings.notification_limit).with_overflow(settings.notification_overflow),
        );
        let hub = Hub::new(Control::new(badge, rails.clone(), inbox.clone(), clock), seats);
        let staff = match (relaying_workers(&rails) >> 1).count_ones() {
            _ if !settings.progress_thread => Staff::One,
            ..=1 => Staff::Few,
            _ => Staff::Many,
        };
        let cpus = |worker| locality.cpus_near(rails.iter().filter(|rail| rail.worker == worker));
        let exporter = Exporter::new(&rails, badge.secret);
        let crew = Crew::start(hub, exporter, chores, staff, cpus)?;
        exit::close_at_exit(&crew);
        monitor::start(&crew, name, &rails, &inbox);
        let (name, (gpus, warnings, warden)) = (name.into(), Default::default());
        Ok(Self {
            crew,
            name,
            badge,
            settings,
            rails,
            registrations,
            aliases: Aliases::default(),
            locality,
            inbox,
            gpus,
            warnings,
            warden,
            rocr_mismatch: OnceLock::new(),
        })
    }

    /// Fails in a forked child, where any of the engine's locks may be held for good.
    #[inline]
    pub fn check_not_inherited(&self) -> Result<()> {
        if self.crew.hub.is_inherited() { Err(Error::Closed) } else { Ok(()) }
    }

    /// For a handle that is dropped. In a forked child it leaks the engine and the handle's `part`,
    /// whose files, sockets and registrations are the parent's, and says so.
    pub fn leak_if_inherited<T>(self: &Arc<Self>, part: &Arc<T>) -> bool {
        let is_inherited = self.crew.hub.is_inherited();
        if is_inherited {
            std::mem::forget((self.clone(), part.clone()));
        }
        is_inherited
    }

    pub fn seal(&self, message: &[u8]) -> Result<Vec<u8>> {
        Error::check_limit(
            "the size of a notification in bytes",
            MAX_NOTIFICATION_BYTES,
            message.len(),
        )?;
        Ok(wire::seal_note(&self.name, message))
    }
}
