//! The sessions with all peers, and which of them have something to do.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::session::{Context, Session};
use crate::error::{Error, Result};
use crate::rail::RailAttributes;
use crate::request::LoadedPeer;
use crate::route::{Lane, PeerInfo};
use crate::wire::{EngineMetadata, Head, MAX_PEERS, Reply};

#[derive(Default)]
pub(super) struct Sessions {
    by_instance: FxHashMap<u64, Session>,
    /// Each peer's instance by its secret, since a `WrongSecret` reply carries only the secret.
    by_secret: FxHashMap<u64, u64>,
    /// The sessions that have work, and those that have had an event since they were last driven.
    working: FxHashSet<u64>,
    scheduled: Vec<u64>,
}

impl Sessions {
    pub fn add(
        &mut self,
        rails: &Arc<[RailAttributes]>,
        metadata: EngineMetadata,
        lanes: Result<Vec<Lane>>,
        context: &mut Context,
    ) -> Result<Arc<LoadedPeer>> {
        let count = self.by_instance.len();
        let session = match self.by_instance.entry(metadata.instance) {
            Entry::Occupied(known) if known.get().peer_info.metadata == metadata => {
                known.into_mut()
            }
            Entry::Occupied(_) => {
                return Err(Error::Metadata(
                    "it differs from what the same engine exported before; export it again".into(),
                ));
            }
            Entry::Vacant(new) => {
                let lanes =
                    Error::check_limit("the number of peers", MAX_PEERS, count + 1).and(lanes)?;
                self.by_secret.insert(metadata.secret, metadata.instance);
                new.insert(Session::new(Arc::new(PeerInfo::new(rails, metadata, lanes)), context))
            }
        };
        session.handles += 1;
        session.undelivered = None;
        let (info, state) = (session.peer_info.clone(), session.state.clone());
        Ok(Arc::new(LoadedPeer { info, state, is_removed: false.into() }))
    }

    pub fn all(&self) -> impl Iterator<Item = &Session> {
        self.by_instance.values()
    }

    pub fn of(&self, peer_info: &PeerInfo) -> Option<&Session> {
        self.by_instance.get(&peer_info.metadata.instance)
    }

    /// The sessions that the application has a handle to.
    pub fn loaded(&self) -> impl Iterator<Item = &Session> {
        self.by_instance.values().filter(|session| session.handles > 0)
    }

    pub fn working(&self) -> impl Iterator<Item = &Session> {
        self.working.iter().filter_map(|id| self.by_instance.get(id))
    }

    /// Whether some session has had an event since the last `drive`.
    pub fn any_scheduled(&self) -> bool {
        !self.scheduled.is_empty()
    }

    /// Finds a session without scheduling it, for changes that only its watchdog reads.
    pub fn get(&mut self, id: u64) -> Option<&mut Session> {
        self.by_instance.get_mut(&id)
    }

    /// Finds a session, and schedules it for the next `drive`.
    #[inline]
    pub fn schedule(&mut self, id: u64) -> Option<&mut Session> {
        let session = self.by_instance.get_mut(&id)?;
        if !std::mem::replace(&mut session.is_scheduled, true) {
            self.scheduled.push(id);
            self.working.insert(id);
        }
        Some(session)
    }

    pub fn schedule_all(&mut self) {
        let all: Vec<_> = self.by_instance.keys().copied().collect();
        all.into_iter().for_each(|id| _ = self.schedule(id));
    }

    #[inline]
    pub fn with<T>(&mut self, id: u64, work: impl FnOnce(&mut Session) -> T) -> Option<T> {
        self.schedule(id).map(work)
    }

    pub fn with_working(&mut self, mut work: impl FnMut(&mut Session)) {
        for &id in &self.working {
            let Some(session) = self.by_instance.get_mut(&id) else { continue };
            if !std::mem::replace(&mut session.is_scheduled, true) {
                self.scheduled.push(id);
            }
            work(session);
        }
    }

    pub fn on_reply(&mut self, head: &Head, reply: Reply, tail: &[u8], context: &mut Context) {
        let id = match reply {
            Reply::WrongSecret => self.by_secret.get(&head.secret).copied(),
            _ => Some(head.sender),
        };
        if let Some(session) = id.and_then(|id| self.schedule(id)) {
            session.on_reply(head, reply, tail, context);
        }
    }

    pub fn drive(&mut self, context: &mut Context) {
        for id in self.scheduled.drain(..) {
            let Some(session) = self.by_instance.get_mut(&id) else { continue };
            session.is_scheduled = false;
            session.drive(context);
            if !session.has_work() {
                self.working.remove(&id);
                session.on_idle(context);
                if session.handles == 0 {
                    session.reset(context);
                    context.ended.add(session);
                    self.by_secret.remove(&session.peer_info.metadata.secret);
                    self.by_instance.remove(&id);
                }
            }
        }
    }

    pub fn abandon(self, error: &Error) {
        self.by_instance.into_values().for_each(|session| session.abandon(error));
    }
}
