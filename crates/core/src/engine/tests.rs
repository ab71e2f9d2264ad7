//! The scheduler and the prefix cache, on a model that checks its memory and computes nothing.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::ControlFlow;
use std::rc::Rc;

use fastrand::Rng;
use strata_kernels::{BlockId, BlockKind, DeviceError, PAGE_TOKENS};

use super::scheduler::{Client, Scheduler};
use super::sequence::Sequence;
use crate::backend::{Blocks, Outputs, Runner, SequenceInput};
use crate::protocol::engine::*;

const VOCAB: usize = 3;
const CHUNK: usize = 64;

/// A page holds its tokens, and a state all tokens so far. Every block counts as one byte.
#[derive(Default)]
struct Fake {
    is_recurrent: bool,
    max_blocks: usize,
    blocks: RefCell<HashMap<BlockId, Vec<Token>>>,
    /// The rows of each sequence of each pass.
    passes: RefCell<Vec<Vec<usize>>>,
}

/// Mostly a cycle, so that drafts are tried, and often right.
fn next_token(tokens: &[Token]) -> Token {
    (tokens[tokens.len() - 1] + 1 + Token::from(tokens.iter().sum::<Token>().is_multiple_of(17))) % VOCAB as Token
}

impl Blocks for Fake {
    fn bytes(&self, kind: BlockKind) -> usize {
        usize::from(kind == BlockKind::Page || self.is_recurrent)
    }

    fn allocate(&self, _: BlockKind) -> Option<BlockId> {
        let mut blocks = self.blocks.borrow_mut();
        let id = (0..self.max_blocks as BlockId).find(|id| !blocks.contains_key(id))?;
        blocks.insert(id, Vec::new());
        Some(id)
    }

    fn free(&self, block: BlockId) {
        self.blocks.borrow_mut().remove(&block).unwrap();
    }

    fn copy(&self, from: BlockId, to: BlockId) {
        let contents = self.blocks.borrow()[&from].clone();
        self.blocks.borrow_mut().insert(to, contents).unwrap();
    }
}

impl Runner for Fake {
    fn vocab_size(&self) -> usize {
        VOCAB
    }

    fn chunk_tokens(&self) -> usize {
        CHUNK
    }

    fn blocks(&self) -> &dyn Blocks {
        self
    }

    fn make_room(&self) -> bool {
        false
    }

    fn gpu_stats(&self) -> Option<GpuStats> {
        None
    }

    fn mtp_width(&self) -> Option<usize> {
        None
    }

    fn forward(
        &self,
        sequences: &[SequenceInput],
        _: Option<&[f32]>,
        outputs: &mut Outputs,
        should_continue: &mut dyn FnMut() -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>, DeviceError> {
        let mut blocks = self.blocks.borrow_mut();
        self.passes.borrow_mut().push(sequences.iter().map(|input| input.tokens.len() - input.computed).collect());
        outputs.logits.clear();
        for &SequenceInput { tokens, computed, pages, state, logit_rows, .. } in sequences {
            for (position, &token) in tokens.iter().enumerate() {
                let page = blocks.get_mut(&pages[position / PAGE_TOKENS]).unwrap();
                if position >= computed {
                    page.truncate(position % PAGE_TOKENS);
                    page.push(token);
                }
                assert_eq!(page[position % PAGE_TOKENS], token);
            }
            if let Some(state) = state {
                assert_eq!(blocks.insert(state, tokens.into()).unwrap(), tokens[..computed]);
            }
            for len in tokens.len() + 1 - logit_rows..=tokens.len() {
                outputs.logits.extend((0..VOCAB as Token).map(|token| f32::from(token == next_token(&tokens[..len]))));
            }
        }
        Ok(should_continue())
    }
}

#[derive(Default)]
struct Events(HashMap<JobId, Vec<JobEvent>>);

impl Client for Events {
    fn send(&mut self, job: JobId, event: JobEvent) {
        self.0.entry(job).or_default().push(event);
    }

    fn should_continue(&mut self, _: &[JobId]) -> ControlFlow<()> {
        ControlFlow::Continue(())
    }
}

struct Rig {
    model: Rc<Fake>,
    scheduler: Scheduler,
    events: Events,
    /// Each job's prompt and its right answer.
    jobs: Vec<(usize, Vec<Token>)>,
}

impl Rig {
    fn new(is_recurrent: bool, max_blocks: usize, cache_blocks: usize) -> Self {
        let model = Rc::new(Fake { is_recurrent, max_blocks, ..Fake::default() });
        let config = EngineConfig { speculation: Speculation::Auto, ..EngineConfig::new("") };
        Self {
            scheduler: Scheduler::new(model.clone(), &config, cache_blocks),
            model,
            events: Events::default(),
            jobs: Vec::new(),
        }
    }

    fn submit(&mut self, prompt: Vec<Token>, max_tokens: usize) -> JobId {
        let id = self.jobs.len() as JobId;
        let mut all = prompt.clone();
        for _ in 0..max_tokens {
            all.push(next_token(&all));
        }
        self.jobs.push((prompt.len(), all));
        let sampling = Sampling { temperature: 0.0, ..Sampling::default() };
        let job =
            Job { turn_ends: vec![prompt.len() / 2 + 1, prompt.len()], prompt, max_tokens, sampling, ..Job::default() };
        self.scheduler.submit(Sequence::new(id, job, None));
        id
    }

    fn step(&mut self) {
        self.scheduler.admit(&mut self.events);
        self.scheduler.step(&mut self.events).unwrap();
    }

    fn finish(&mut self) {
        assert!((0..100_000).any(|_| {
            self.step();
            self.scheduler.is_idle()
        }));
    }

    /// How much of the prompt was cached.
    fn run(&mut self, prompt: &[Token]) -> usize {
        let id = self.submit(prompt.into(), 1);
        self.finish();
        let JobEvent::Started { cached_tokens } = self.events.0[&id][0] else { panic!("it did not start") };
        cached_tokens
    }
}

fn text(seed: u64, len: usize) -> Vec<Token> {
    let mut rng = Rng::with_seed(seed);
    [seed as Token % 3].into_iter().chain(std::iter::repeat_with(|| rng.u32(..VOCAB as Token))).take(len).collect()
}

#[test]
fn every_job_gets_its_own_answer_whatever_else_happens() {
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let mut rig = Rig::new(rng.bool(), rng.usize(6..40), rng.usize(..30));
        let mut cancelled = Vec::new();
        for _ in 0..40 {
            let mut prompt =
                rng.choice(&rig.jobs).map_or(Vec::new(), |(_, all)| all[..rng.usize(..=all.len().min(200))].into());
            prompt.extend(text(rng.u64(..), rng.usize(1..60)));
            let id = rig.submit(prompt, rng.usize(1..70));
            for _ in 0..rng.usize(..50) {
                rig.step();
            }
            if rng.u8(..5) == 0 {
                cancelled.push(rng.u64(..=id));
                rig.scheduler.cancel(cancelled[cancelled.len() - 1]);
            }
        }
        rig.finish();
        for (id, (prompt_tokens, all)) in (0..).zip(&rig.jobs) {
            let events = rig.events.0.remove(&id).unwrap_or_default();
            let token = |event: &JobEvent| if let JobEvent::Token { token, .. } = event { Some(*token) } else { None };
            let answer: Vec<_> = events.iter().filter_map(token).collect();
            assert!(all[*prompt_tokens..].starts_with(&answer), "seed {seed}");
            match events.last() {
                Some(JobEvent::Finished(Finish::MaxTokens)) => assert_eq!(events.len(), all.len() - prompt_tokens + 2),
                Some(JobEvent::Failed(JobError::OutOfMemory(_))) => {
                    assert!(all.len().div_ceil(PAGE_TOKENS) + 1 > rig.model.max_blocks, "seed {seed}: job {id} fits");
                }
                _ => assert!(cancelled.contains(&id), "seed {seed}: job {id} got no answer"),
            }
        }
        let stats = rig.scheduler.stats();
        assert_eq!([stats.kv_bytes, stats.prefix_cache_bytes], [rig.model.blocks.borrow().len() as u64; 2]);
    }
}

#[test]
fn conversations_that_take_turns_all_hit_until_the_oldest_is_evicted() {
    for is_recurrent in [false, true] {
        let mut rig = Rig::new(is_recurrent, 100, if is_recurrent { 30 } else { 20 });
        assert_eq!([0, 1].map(|seed| rig.run(&text(seed, 200))), [0, 0]);
        assert!([0, 1, 0].into_iter().all(|seed| rig.run(&text(seed, 230)) >= 199));
        assert_eq!(rig.run(&text(2, 300)), 0);
        assert_eq!([0, 1].map(|seed| rig.run(&text(seed, 231)) >= 229), [true, false]);
    }
}

#[test]
fn a_long_prompt_leaves_room_for_the_answers_beside_it() {
    let mut rig = Rig::new(false, 100, 0);
    rig.submit(text(0, 5), 1000);
    rig.step();
    rig.submit(text(1, 1000), 1);
    for _ in 0..20 {
        rig.step();
    }
    assert!(rig.model.passes.borrow()[1..].iter().all(|rows| rows == &[1, CHUNK / 8]));
}
