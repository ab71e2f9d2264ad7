//! The pages and snapshots that are in memory, and the order in which they leave.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;
use std::sync::Arc;

use strata_kernels::Arena;

use super::path::{Mark, Symbol, common_prefix};
use crate::engine::blocks::Block;
use crate::store::prompts::Key;

/// The lowest leaves first. It is the time of the last use, in nanoseconds since 1970, but for a spare snapshot.
pub type Rank = u64;

/// A snapshot that others make up for has a rank below this: the tokens that its loss could cost. It is never saved.
pub const SPARE: Rank = 1 << 40;

pub struct Node {
    pub contents: Contents,
    pub kind: Kind,
    pub rank: Rank,
    /// The running sequences that hold it. With any, it is on the device and counts against no budget.
    pub users: usize,
    /// As far as is known, the disk has it.
    pub is_saved: bool,
}

#[derive(Clone)]
pub enum Contents {
    Device(Rc<Block>),
    Host(Arc<Arena>),
}

/// A page's parent, and its own tokens. Only a full page has children.
pub type Edge = (Key, Box<[Symbol]>);

pub enum Kind {
    Page(Edge),
    /// A recurrent state, and then the page that it ends in, unless that is full.
    Snapshot(Snapshot),
}

#[derive(Default)]
pub struct Snapshot {
    pub(super) earlier: Vec<Mark>,
    /// The snapshot after the answer that followed this one.
    pub answer: Option<Key>,
    /// Conversations part here, so none of them may take it for spare.
    pub is_fork: bool,
}

/// The nodes in one kind of memory that no sequence holds.
#[derive(Default)]
pub struct Idle {
    pub order: BTreeSet<(Rank, Key)>,
    pub bytes: usize,
}

#[derive(Default)]
pub struct Tree {
    nodes: HashMap<Key, Node>,
    edges: BTreeMap<Edge, Key>,
    pub on_device: Idle,
    pub on_host: Idle,
    pub unsaved: BTreeSet<(Rank, Key)>,
}

impl Contents {
    pub fn bytes(&self) -> usize {
        match self {
            Self::Device(block) => block.bytes,
            Self::Host(bytes) => bytes.len(),
        }
    }
}

impl Node {
    pub fn needs_saving(&self) -> bool {
        !self.is_saved && self.rank >= SPARE
    }
}

impl Tree {
    pub fn get(&self, key: Key) -> Option<&Node> {
        self.nodes.get(&key)
    }

    pub fn snapshot(&mut self, key: Key) -> Option<&mut Snapshot> {
        match &mut self.nodes.get_mut(&key)?.kind {
            Kind::Snapshot(snapshot) => Some(snapshot),
            Kind::Page(_) => None,
        }
    }

    /// The child that starts with most of these symbols, and how many that are.
    pub fn nearest(&self, parent: Key, symbols: &[Symbol]) -> Option<(Key, usize)> {
        let edge = (parent, symbols.into());
        let neighbours = self.edges.range(..&edge).next_back().into_iter().chain(self.edges.range(&edge..).next());
        let children = neighbours.filter(|((other, _), _)| *other == parent);
        children.map(|((_, own), &key)| (key, common_prefix(own, symbols))).max_by_key(|&(_, shared)| shared)
    }

    pub fn insert(&mut self, key: Key, node: Node) {
        self.remove(key);
        if let Kind::Page(edge) = &node.kind {
            self.edges.insert(edge.clone(), key);
        }
        self.attach(key, node);
    }

    pub fn remove(&mut self, key: Key) -> Option<Node> {
        let node = self.detach(key)?;
        if let Kind::Page(edge) = &node.kind {
            self.edges.remove(edge);
        }
        Some(node)
    }

    /// False if there is no such node.
    pub fn update(&mut self, key: Key, change: impl FnOnce(&mut Node)) -> bool {
        let Some(mut node) = self.detach(key) else { return false };
        change(&mut node);
        self.attach(key, node);
        true
    }

    fn attach(&mut self, key: Key, node: Node) {
        if let Some(idle) = self.idle(&node) {
            idle.order.insert((node.rank, key));
            idle.bytes += node.contents.bytes();
        }
        if node.needs_saving() {
            self.unsaved.insert((node.rank, key));
        }
        self.nodes.insert(key, node);
    }

    fn detach(&mut self, key: Key) -> Option<Node> {
        let node = self.nodes.remove(&key)?;
        if let Some(idle) = self.idle(&node) {
            idle.order.remove(&(node.rank, key));
            idle.bytes -= node.contents.bytes();
        }
        self.unsaved.remove(&(node.rank, key));
        Some(node)
    }

    fn idle(&mut self, node: &Node) -> Option<&mut Idle> {
        match node.contents {
            _ if node.users > 0 => None,
            Contents::Device(_) => Some(&mut self.on_device),
            Contents::Host(_) => Some(&mut self.on_host),
        }
    }
}
