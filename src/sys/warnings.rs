//! Warnings that are given once.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use crate::sys::logging;
use crate::sys::sync::lock;

/// The warnings that one engine has logged. Clones share the set.
#[derive(Clone, Default)]
pub(crate) struct Warnings(Arc<Mutex<HashSet<String>>>);

impl Warnings {
    pub fn once(&self, warning: String) {
        let mut given = lock(&self.0);
        let is_new = given.len() < 64 && given.insert(warning.clone());
        drop(given);
        if is_new {
            logging::warn!("{warning}");
        }
    }
}
