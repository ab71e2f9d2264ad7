//! Graphs for the lists of launches that come again, within a budget of VRAM.

use std::collections::HashMap;
use std::sync::Arc;

use super::Card;
use super::driver::{GraphId, QueueId};
use super::launch::Launch;

/// When there is no room, lists that have not come for this many passes go. Making a graph costs more than launching
/// its kernels, so graphs that are all in use must not push each other out.
const STALE_PASSES: u64 = 128;
/// Lists without a graph take only host memory.
const MAX_LISTS: usize = 4096;

pub(super) struct Graphs {
    lists: HashMap<Vec<Launch>, Entry>,
    nodes: usize,
    max_nodes: usize,
    pass: u64,
    /// A list has gone without a graph for want of room.
    crowded: bool,
    budget_bytes: usize,
    card: Arc<Card>,
}

struct Entry {
    graph: Option<Graph>,
    last_pass: u64,
}

impl Graphs {
    /// The driver allocates for graphs by itself, so their whole budget counts as used from the start.
    pub fn new(card: &Arc<Card>, budget_bytes: usize) -> Self {
        card.charge(budget_bytes);
        let max_nodes = budget_bytes / card.limits().graph_node_bytes;
        Self { lists: HashMap::new(), nodes: 0, max_nodes, pass: 0, crowded: false, budget_bytes, card: card.clone() }
    }

    /// The list's graph, if it has come before and there is room.
    pub fn find(&mut self, queue: QueueId, launches: &[Launch]) -> Option<GraphId> {
        let Some(entry) = self.lists.get_mut(launches) else {
            if self.lists.len() < MAX_LISTS {
                self.lists.insert(launches.to_vec(), Entry { graph: None, last_pass: self.pass });
            } else {
                self.crowded = true;
            }
            return None;
        };
        entry.last_pass = self.pass;
        if entry.graph.is_none() && self.nodes + launches.len() <= self.max_nodes {
            match self.card.driver.record_graph(queue, launches) {
                Some(id) => {
                    entry.graph = Some(Graph { id, card: self.card.clone() });
                    self.nodes += launches.len();
                }
                // The card has less room than planned. Asking again would cost every pass a capture.
                None => self.max_nodes = self.nodes,
            }
        }
        let Some(graph) = &entry.graph else {
            self.crowded = true;
            return None;
        };
        Some(graph.id)
    }

    /// The GPU is idle.
    pub fn end_pass(&mut self) {
        self.pass += 1;
        if std::mem::take(&mut self.crowded) {
            self.lists.retain(|_, entry| entry.last_pass + STALE_PASSES > self.pass);
            let captured = self.lists.iter().filter(|(_, entry)| entry.graph.is_some());
            self.nodes = captured.map(|(launches, _)| launches.len()).sum();
        }
    }
}

impl Drop for Graphs {
    fn drop(&mut self) {
        self.card.refund(self.budget_bytes);
    }
}

struct Graph {
    id: GraphId,
    card: Arc<Card>,
}

impl Drop for Graph {
    fn drop(&mut self) {
        self.card.driver.destroy_graph(self.id);
    }
}
