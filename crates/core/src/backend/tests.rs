use std::cell::RefCell;
use std::ops::ControlFlow;
use std::rc::Rc;

use strata_kernels::cpu::{Cpu, Pool};
use strata_kernels::{BlockId, BlockKind, Isa, PAGE_TOKENS};

use super::block_map::BlockMap;
use super::cpu_stage::CpuStage;
use super::load::Loader;
use super::plan::HostPlan;
use super::runner::ModelRunner;
use super::stage::{Layers, Stage};
use super::*;
use crate::experts::ExpertStore;
use crate::model::{self, Model};
use crate::protocol::engine::{EngineConfig, Speculation, Token};
use crate::store::Sources;

/// The tiny Flash-Next, with a new stage at each of these layers.
fn runner(cuts: &[usize], chunk_tokens: usize) -> ModelRunner {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/models/qwen4_exp");
    let config = EngineConfig { speculation: Speculation::Mtp, ..EngineConfig::new(path) };
    let model = Rc::new(Model::for_engine(&model::open(&config.model).unwrap(), &config).unwrap());
    let sizes = Sizes::of(&model, 1);
    let plan = HostPlan::new(&sizes, false, &config, 1 << 30, 0);
    let cpu = Cpu::new(Isa::available()[0], Pool::new(1).unwrap(), model.layout, 0);
    let mut progress = |_: &str, _, _| ();
    let mut loader = Loader::new(cpu.pool(), &plan, &sizes, &mut progress);
    let experts = Rc::new(RefCell::new(ExpertStore::new(loader.experts(&model).unwrap(), sizes.top_k)));
    let tables = loader.tables(&model).unwrap();
    let mut stages: Vec<Box<dyn Stage>> = Vec::new();
    for ends in [&[0], cuts, &[model.layers.len()]].concat().windows(2) {
        let part = model.part(ends[0]..ends[1]);
        let device = cpu.sibling(part.layout, 1 << 30);
        let weights = loader.dense(&model, &part, &tables, &device).unwrap();
        let layers = Layers { model: model.clone(), part, experts: experts.clone(), weights, device };
        // So that the stages give one block different numbers.
        for _ in 0..stages.len() {
            layers.allocate(BlockKind::State).unwrap();
        }
        stages.push(Box::new(CpuStage { layers, chunk_tokens }));
    }
    ModelRunner { model, mapped: Sources::of([]), encoder: None, experts, scores: None, blocks: BlockMap::new(stages) }
}

const LEN: usize = 600;

fn forward(runner: &ModelRunner, sequences: &[SequenceInput], mtp_hidden: Option<&[f32]>) -> Outputs {
    let mut outputs = Outputs::default();
    let ended = runner.forward(sequences, mtp_hidden, &mut outputs, &mut || ControlFlow::Continue(()));
    assert!(ended.unwrap().is_continue());
    outputs
}

fn pages(runner: &ModelRunner, kind: BlockKind) -> Vec<BlockId> {
    (0..LEN.div_ceil(PAGE_TOKENS)).map(|_| runner.blocks().allocate(kind).unwrap()).collect()
}

fn tokens() -> Vec<Token> {
    (0..LEN as Token).map(|position| position * 7 % 300).collect()
}

/// Of two prompts in one pass, of a token after the second on a copy of its state, and of a draft.
fn logits(runner: &ModelRunner) -> Vec<Vec<f32>> {
    let [first, second, mtp] = [BlockKind::Page, BlockKind::Page, BlockKind::MtpPage].map(|kind| pages(runner, kind));
    let [first_state, state, copy] = [(); 3].map(|()| runner.blocks().allocate(BlockKind::State));
    let tokens = tokens();
    let sequence = SequenceInput { pages: &second, state, logit_rows: 1, ..SequenceInput::default() };
    let prompts = [
        SequenceInput { tokens: &tokens[500..], pages: &first, state: first_state, ..sequence },
        SequenceInput { tokens: &tokens[..LEN - 1], hidden_rows: 49, ..sequence },
    ];
    let prompts = forward(runner, &prompts, None);
    runner.blocks().copy(state.unwrap(), copy.unwrap());
    let next = SequenceInput { tokens: &tokens, computed: LEN - 1, state: copy, ..sequence };
    let draft = SequenceInput { tokens: &tokens[LEN - 49..], pages: &mtp, ..sequence };
    let later = [forward(runner, &[next], None), forward(runner, &[draft], Some(&prompts.hidden))];
    [prompts].into_iter().chain(later).map(|outputs| outputs.logits).collect()
}

#[test]
fn a_model_cut_into_stages_and_a_pass_cut_into_chunks_give_the_same_logits() {
    let whole = runner(&[], 1024);
    let expected = logits(&whole);
    assert_eq!(expected[0].len(), 2 * whole.vocab_size());
    for cut in [runner(&[1, 3], 1024), runner(&[1, 3], 150), runner(&[], 150)] {
        assert_eq!(logits(&cut), expected);
        assert_eq!(cut.expert_use(), whole.expert_use());
    }
}

#[test]
fn a_state_that_is_saved_in_mid_pass_or_replayed_is_that_of_a_shorter_pass() {
    let runner = runner(&[2], 150);
    let pages = pages(&runner, BlockKind::Page);
    let tokens = tokens();
    let state_after = |pass: SequenceInput, replayed: usize| {
        let state = runner.blocks().allocate(BlockKind::State);
        forward(&runner, &[SequenceInput { pages: &pages, state, ..pass }], None);
        runner.replay(0, replayed);
        state.unwrap()
    };
    let bytes = |state: BlockId| {
        let mut bytes = vec![0; runner.blocks().bytes(BlockKind::State)];
        runner.blocks().save(state, BlockKind::State, &mut bytes).unwrap();
        bytes
    };
    let plain = |len: usize| bytes(state_after(SequenceInput { tokens: &tokens[..len], ..Default::default() }, 0));

    let saves = [2, 150, 151, 400].map(|len| (len, runner.blocks().allocate(BlockKind::State).unwrap()));
    let end = state_after(SequenceInput { tokens: &tokens, saves: &saves, ..Default::default() }, 0);
    for (len, state) in saves.into_iter().chain([(LEN, end)]) {
        assert!(bytes(state) == plain(len), "{len}");
    }
    for len in [1, 5, 16] {
        let draft = SequenceInput { tokens: &tokens[..16], is_tentative: true, ..Default::default() };
        assert!(bytes(state_after(draft, len)) == plain(len), "{len}");
    }
}
