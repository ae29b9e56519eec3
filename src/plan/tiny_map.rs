//! A map that allocates nothing for its first entry, which is the only one in most transfers.

use std::hash::Hash;

use rustc_hash::FxHashMap;

pub(crate) struct TinyMap<K, V> {
    first: Option<(K, V)>,
    rest: FxHashMap<K, V>,
}

impl<K, V> Default for TinyMap<K, V> {
    fn default() -> Self {
        Self { first: None, rest: FxHashMap::default() }
    }
}

impl<K: Eq + Hash, V: Copy> TinyMap<K, V> {
    pub fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    pub fn get(&self, key: &K) -> Option<V> {
        match &self.first {
            Some((first, value)) if first == key => Some(*value),
            _ => self.rest.get(key).copied(),
        }
    }

    pub fn get_or_insert_with(&mut self, key: K, make: impl FnOnce() -> V) -> V {
        match &self.first {
            None => self.first.insert((key, make())).1,
            Some((first, value)) if *first == key => *value,
            Some(_) => *self.rest.entry(key).or_insert_with(make),
        }
    }
}
