//! The tokens of one forward pass, and where their sequences keep what came before.

use std::ops::Range;

use crate::BlockId;

pub const PAGE_TOKENS: usize = 32;
/// A window is a ring with room for this many more tokens. So they can be stored before they attend, and a draft can be
/// taken back. A longer pass goes in slices.
pub(crate) const WINDOW_SLACK: usize = 64;

/// Consecutive tokens of one sequence.
#[derive(Debug, Clone)]
pub(crate) struct Run {
    pub rows: Range<usize>,
    /// The first row's place in its sequence.
    pub position: usize,
    /// Where the sequence's page table is in [`Batch::pages`].
    pub pages: Range<usize>,
    pub state: Option<BlockId>,
    /// In order: rows, and blocks that get the state as it is after each.
    pub saves: Vec<(usize, BlockId)>,
    /// A token also sees those after it.
    pub bidirectional: bool,
    /// Its state stays as it is until [`Device::replay`](crate::Device::replay).
    pub is_tentative: bool,
}

impl Run {
    pub fn position_of(&self, row: usize) -> usize {
        self.position + row - self.rows.start
    }

    pub fn state(&self) -> BlockId {
        self.state.expect("the sequences of a model with a state have one")
    }

    /// Those of its rows that are among these.
    pub fn rows_in(&self, slice: &Range<usize>) -> Range<usize> {
        self.rows.start.max(slice.start)..self.rows.end.min(slice.end)
    }

    /// The position of the latest token that the row attends to.
    pub fn last_seen(&self, row: usize) -> usize {
        self.position_of(if self.bidirectional { self.rows.end - 1 } else { row })
    }
}

/// Every buffer of a pass has a row for each token of the batch.
#[derive(Debug, Clone, Default)]
pub struct Batch {
    pub(crate) runs: Vec<Run>,
    pub(crate) pages: Vec<BlockId>,
    /// The rows whose logits are wanted.
    pub(crate) outputs: Vec<u32>,
}

impl Batch {
    /// The patches of one image, which all see each other.
    pub fn image(patches: usize, pages: &[BlockId]) -> Self {
        let mut batch = Self::default();
        batch.push(0..patches, pages.iter().copied(), None, 0);
        batch.make_bidirectional();
        batch
    }

    /// Adds a sequence's tokens at these positions. The last `outputs` of them get logits. Layers that keep nothing in
    /// pages need none.
    pub fn push(
        &mut self,
        positions: Range<usize>,
        pages: impl IntoIterator<Item = BlockId>,
        state: Option<BlockId>,
        outputs: usize,
    ) {
        let rows = self.rows()..self.rows() + positions.len();
        let first_page = self.pages.len();
        let page_count = positions.end.div_ceil(PAGE_TOKENS);
        self.pages.extend(pages.into_iter().take(page_count));
        let pages = first_page..self.pages.len();
        assert!([0, page_count].contains(&pages.len()) && !rows.is_empty() && outputs <= rows.len());
        self.outputs.extend((rows.end - outputs..rows.end).map(|row| row as u32));
        self.runs.push(Run {
            rows,
            position: positions.start,
            pages,
            state,
            saves: Vec::new(),
            bidirectional: false,
            is_tentative: false,
        });
    }

    /// Lets each of the latest sequence's tokens see those after it too.
    pub fn make_bidirectional(&mut self) {
        self.runs.last_mut().expect("a sequence was pushed").bidirectional = true;
    }

    /// Lets the latest sequence keep its state until [`Device::replay`](crate::Device::replay).
    pub fn make_tentative(&mut self) {
        self.runs.last_mut().expect("a sequence was pushed").is_tentative = true;
    }

    /// Has the latest sequence's state saved in another block when it is this long. Call in ascending order.
    pub fn save_state(&mut self, len: usize, block: BlockId) {
        let run = self.runs.last_mut().expect("a sequence was pushed");
        assert!(run.position < len && len <= run.position + run.rows.len());
        run.saves.push((run.rows.start + len - 1 - run.position, block));
    }

    pub fn rows(&self) -> usize {
        self.runs.last().map_or(0, |run| run.rows.end)
    }

    pub fn has_outputs(&self) -> bool {
        !self.outputs.is_empty()
    }

    /// The length of the longest sequence, this batch included.
    pub(crate) fn longest(&self) -> usize {
        self.runs.iter().map(|run| run.position + run.rows.len()).max().unwrap_or(0)
    }

    pub(crate) fn run_of(&self, row: usize) -> &Run {
        &self.runs[self.runs.partition_point(|run| run.rows.end <= row)]
    }

    /// The rows that are stored, and then attend, together.
    pub(crate) fn slices(&self, has_window: bool) -> impl Iterator<Item = Range<usize>> {
        let rows = self.rows();
        let len = if has_window { WINDOW_SLACK } else { rows };
        (0..rows).step_by(len).map(move |start| start..rows.min(start + len))
    }

    /// The states that are saved after one of these rows, each with the block for that.
    pub(crate) fn saves_in(&self, slice: &Range<usize>) -> Vec<[BlockId; 2]> {
        let mut saves = Vec::new();
        for run in &self.runs {
            for (row, saved) in &run.saves {
                if slice.contains(row) {
                    saves.push([run.state(), *saved]);
                }
            }
        }
        saves
    }

    pub(crate) fn has_tentative_run(&self) -> bool {
        self.runs.iter().any(|run| run.is_tentative)
    }

    pub(crate) fn table(&self, run: &Run) -> &[BlockId] {
        &self.pages[run.pages.clone()]
    }
}
