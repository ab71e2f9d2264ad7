//! Stored responses. They are kept in memory only, and the least recently used go first.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::http::Caller;

const MAX_RESPONSES: usize = 1024;
/// Each response counts with all of its history, though responses share that.
const MAX_BYTES: usize = 128 << 20;
const ITEM_BYTES: usize = 96;

/// The latest first.
#[derive(Clone, Default)]
pub struct Store(Arc<Mutex<VecDeque<Arc<Stored>>>>);

/// The part of the store that one key may see.
#[derive(Clone)]
pub struct Shelf {
    store: Store,
    owner: [u8; 32],
}

/// An item of input or output, as JSON.
pub struct Item {
    id: Option<String>,
    pub json: String,
}

pub struct Stored {
    owner: [u8; 32],
    id: String,
    pub json: String,
    /// All input and output so far.
    pub history: Vec<Arc<Item>>,
    bytes: usize,
}

impl Item {
    pub fn new(item: &Value) -> Arc<Self> {
        Arc::new(Self { id: item["id"].as_str().map(String::from), json: item.to_string() })
    }
}

impl Store {
    pub fn shelf(&self, caller: &Caller) -> Shelf {
        Shelf { store: self.clone(), owner: Sha256::digest(caller.key()).into() }
    }
}

impl Shelf {
    fn all(&self) -> MutexGuard<'_, VecDeque<Arc<Stored>>> {
        self.store.0.lock().expect("no holder panics")
    }

    pub fn put(&self, id: String, json: String, history: Vec<Arc<Item>>) {
        let bytes = json.len() + history.iter().map(|item| item.json.len() + ITEM_BYTES).sum::<usize>();
        // It would push out all others, and then itself.
        if bytes > MAX_BYTES {
            return;
        }
        let mut all = self.all();
        all.push_front(Arc::new(Stored { owner: self.owner, id, json, history, bytes }));
        all.truncate(MAX_RESPONSES);
        let mut total_bytes = 0;
        all.retain(|stored| {
            total_bytes += stored.bytes;
            total_bytes <= MAX_BYTES
        });
    }

    pub fn get(&self, id: &str) -> Option<Arc<Stored>> {
        let mut all = self.all();
        let place = all.iter().position(|stored| stored.owner == self.owner && stored.id == id)?;
        let stored = all.remove(place)?;
        all.push_front(stored.clone());
        Some(stored)
    }

    /// False if there is no such response.
    pub fn delete(&self, id: &str) -> bool {
        let mut all = self.all();
        let place = all.iter().position(|stored| stored.owner == self.owner && stored.id == id);
        place.and_then(|place| all.remove(place)).is_some()
    }

    /// Those that it has of the items with these ids.
    pub fn items<'a>(&self, ids: &HashSet<&'a str>) -> HashMap<&'a str, Arc<Item>> {
        let own = Vec::from_iter(self.all().iter().filter(|stored| stored.owner == self.owner).cloned());
        let mut found = HashMap::new();
        for item in own.iter().flat_map(|stored| &stored.history) {
            if found.len() == ids.len() {
                break;
            }
            if let Some(&id) = item.id.as_deref().and_then(|id| ids.get(id)) {
                found.entry(id).or_insert_with(|| item.clone());
            }
        }
        found
    }
}
