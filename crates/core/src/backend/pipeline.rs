//! Takes a pass through the stages, in chunks. While one stage works on a chunk, the stage before it has the next.

use std::ops::ControlFlow;

use strata_kernels::{Batch, DeviceError};

use super::SequenceInput;
use super::block_map::BlockMap;
use super::stage::{Input, Output, Outputs};
use crate::layers::BatchTokens;

pub struct Chunk<'a> {
    pub sequences: Vec<SequenceInput<'a>>,
    pub tokens: BatchTokens<'a>,
}

/// The pass's rows, in chunks of this many. A sequence's outputs come from the last that has some of its rows.
pub fn cut<'a>(sequences: &[SequenceInput<'a>], rows: usize) -> Vec<Vec<SequenceInput<'a>>> {
    let mut chunks = Vec::new();
    let mut room = 0;
    for &(mut sequence) in sequences {
        while sequence.computed < sequence.tokens.len() {
            if room == 0 {
                chunks.push(Vec::new());
                room = rows;
            }
            let end = sequence.tokens.len().min(sequence.computed + room);
            let (saves, later_saves) = sequence.saves.split_at(sequence.saves.partition_point(|&(len, _)| len <= end));
            let mut piece = SequenceInput { tokens: &sequence.tokens[..end], saves, ..sequence };
            if end < sequence.tokens.len() {
                piece = SequenceInput { logit_rows: 0, hidden_rows: 0, ..piece };
            }
            piece.hidden_rows = piece.hidden_rows.min(end - piece.computed);
            chunks.last_mut().expect("one has room").push(piece);
            room -= end - sequence.computed;
            sequence = SequenceInput { computed: end, saves: later_saves, ..sequence };
        }
    }
    chunks
}

pub fn run(
    blocks: &BlockMap,
    chunks: &[Chunk],
    mtp_hidden: Option<&[f32]>,
    outputs: &mut Outputs,
    should_continue: &mut dyn FnMut() -> ControlFlow<()>,
) -> Result<ControlFlow<()>, DeviceError> {
    let stages = &blocks.stages;
    let last = stages.len() - 1;
    let first = if mtp_hidden.is_some() { last } else { 0 };
    // What each stage has last handed on.
    let mut handed = vec![Vec::new(); last];
    let mut earlier_logits = Vec::new();
    for turn in first..last + chunks.len() {
        let mut passes = Vec::new();
        for (index, stage) in stages.iter().enumerate().take(turn + 1).skip(first) {
            let Some(chunk) = chunks.get(turn - index) else { continue };
            let input = match mtp_hidden {
                Some(hidden) => Input::Mtp(hidden),
                None if index == 0 => Input::Tokens,
                None => Input::Hidden(&handed[index - 1]),
            };
            passes.push((index, chunk, stage.begin(&batch(blocks, chunk, index), &chunk.tokens, input)?));
        }

        // A layer only queues work for its card, so the cards run side by side if they get their layers in turn.
        let mut flow = ControlFlow::Continue(());
        let mut has_advanced = true;
        while has_advanced && flow.is_continue() {
            has_advanced = false;
            for (_, _, pass) in &mut passes {
                has_advanced |= pass.advance();
            }
            flow = should_continue();
        }

        for (index, chunk, pass) in passes {
            if flow.is_break() {
                pass.finish(Output::Nothing)?;
                continue;
            }
            if index < last {
                pass.finish(Output::Hidden(&mut handed[index]))?;
            } else {
                let hidden_rows = chunk.sequences.iter().map(|sequence| sequence.hidden_rows).sum();
                pass.finish(Output::Logits { outputs, hidden_rows })?;
                if turn - index + 1 < chunks.len() {
                    earlier_logits.append(&mut outputs.logits);
                }
            }
            stages[index].learn(chunk.tokens.histories.len());
        }
        if flow.is_break() {
            return Ok(flow);
        }
    }
    outputs.logits.splice(..0, earlier_logits);
    Ok(ControlFlow::Continue(()))
}

fn batch(blocks: &BlockMap, chunk: &Chunk, stage: usize) -> Batch {
    let own = |block| blocks.in_stage(block, stage);
    let mut batch = Batch::default();
    for sequence in &chunk.sequences {
        let pages = sequence.pages.iter().filter_map(|&page| own(page));
        batch.push(sequence.computed..sequence.tokens.len(), pages, sequence.state.and_then(own), sequence.logit_rows);
        for &(len, block) in sequence.saves {
            if let Some(block) = own(block) {
                batch.save_state(len, block);
            }
        }
        if sequence.is_bidirectional {
            batch.make_bidirectional();
        }
        if sequence.is_tentative {
            batch.make_tentative();
        }
    }
    batch
}
